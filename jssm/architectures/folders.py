"""A Hugging Face checkpoint, as the header of the GGUF file that it would convert to."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jssm.errors import ModelError
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.formats.gguf.origin import origin_of
from jssm.formats.gguf.reader import Header, Metadata, Tensor, blaming
from jssm.formats.huggingface import adapters, families
from jssm.formats.huggingface.checkpoint import HEAD, link_tensors, with_usual_names
from jssm.formats.huggingface.families.parts import Translation
from jssm.formats.huggingface.settings import read_json
from jssm.formats.huggingface.tensors import read_tensors, weight_files
from jssm.formats.sources import Folder
from jssm.model import Model
from jssm.text.huggingface.reading import read_vocabulary


class ConfigOnly(Checkpoint):
    """A file that has the tensors that a config calls for, in whatever shapes a builder asks for."""

    def __init__(self, translation: Translation) -> None:
        architecture, self._names = translation.architecture, translation.links.keys()
        super().__init__(Metadata({"general.architecture": architecture}), {})
        self.rewrite(translation.keys)

    def has(self, name: str) -> bool:
        return name in self._names

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor("F32", shape)


def read_folder(folder: Folder, build: Callable[[Checkpoint], Model]) -> Header:
    """Check a checkpoint against the model that `build` makes of its config, before any large download."""
    if adapters.CONFIG in folder.files and not any(file.startswith("model.") for file in folder.files):
        raise ModelError(f"{folder.name} is an adapter: give it as lora, beside the model that it adapts")
    config, files = read_json(folder, "config.json"), weight_files(folder)
    path = folder.fetch("config.json")

    def understand(config: dict[str, Any]) -> tuple[Translation, Checkpoint, Model]:
        with blaming(path):
            translation = families.translate(config)
            try:
                return translation, (file := ConfigOnly(translation)), build(file)
            except ModelError as error:
                raise ModelError(f"its sizes do not fit together: in GGUF's terms, {error}") from None

    translation, file, model = understand(config)
    stored = with_usual_names(read_tensors(folder, files), translation.links)
    if HEAD in stored and model.head is None:
        translation, file, model = understand(config := config | {"tie_word_embeddings": False})
    tensors = link_tensors(stored, translation.links, origin_of(model), folder.name)
    keys = read_vocabulary(folder, model.vocabulary_size)
    keys |= {"general.name": _name(folder), families.SOURCE_CONFIG: json.dumps(config)}
    return Header(path.parent, file.metadata.updated(keys), tensors)


def _name(folder: Folder) -> str:
    return re.sub(r"@.*", "", Path(folder.name).absolute().name)
