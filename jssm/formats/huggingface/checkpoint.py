"""Finding each of GGUF's tensors among a checkpoint's, with errors in the checkpoint's own names."""

import math

from jssm.errors import ModelError
from jssm.formats.gguf.origin import Origin
from jssm.formats.gguf.reader import Tensor
from jssm.formats.gguf.weights import SLAB
from jssm.formats.huggingface.families.parts import Links
from jssm.formats.huggingface.links import linked
from jssm.formats.huggingface.tensors import bare, read_floats, require_floats

HEAD = "lm_head.weight"


def with_usual_names(stored: dict[str, Tensor], links: Links) -> dict[str, Tensor]:
    """Drop draft layers and a tied head's copy, and give the embedding its usual name.

    A head that differs from the embedding stays, although the config ties them. transformers then uses it.
    """
    stored = {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")}
    embedding, is_tied = bare(links["token_embd.weight"].name), "output.weight" not in links
    for other in ("embedding.weight", *[HEAD] * is_tied):  # savers keep either name of a shared tensor
        if embedding not in stored and other in stored:
            stored[embedding] = stored.pop(other)
    if is_tied and HEAD in stored and _are_equal(stored[HEAD], stored[embedding], embedding):
        del stored[HEAD]
    return stored


def _are_equal(head: Tensor, embedding: Tensor, name: str) -> bool:
    require_floats(name, embedding, embedding.shape, "config.json")
    size = math.prod(require_floats(HEAD, head, embedding.shape, "the embedding").shape)

    def run(tensor: Tensor, start: int) -> bytes:
        return read_floats(HEAD, tensor, start, min(start + SLAB, size)).tobytes()

    return head.type == embedding.type and all(
        run(head, i) == run(embedding, i) for i in range(0, size, SLAB)
    )


def link_tensors(stored: dict[str, Tensor], links: Links, wanted: Origin, folder: str) -> dict[str, Tensor]:
    """Give the tensors that a model wants, by GGUF's names. Every stored one must be needed."""
    tensors, unused, matrices = {}, dict(stored), set(wanted.projections)
    for each in wanted.placeholders:
        link, sources = links[each.name], []
        shape = link.stored_shape(each.shape)
        for name in link.names(each.shape):
            if bare(name) not in stored:
                raise ModelError(f"{folder} lacks tensor {name}: config.json needs one of shape {shape}")
            sources.append(require_floats(name, stored[bare(name)], shape, "config.json"))
            unused.pop(bare(name), None)
        is_matrix = each.name in matrices and not each.keeps_float32
        tensors[each.name] = linked(link, tuple(sources), each.stored_shape, is_matrix)
    for name, tensor in unused.items():
        raise ModelError(f"{tensor.path}: tensor {name:.200} is unexpected: config.json describes none")
    return tensors
