"""Mutate checkpoints and PEFT adapters, under caps on time and memory: each is read, or raises ModelError.

python -m tests.checkpoints.fuzz 10000
"""

import collections
import faulthandler
import json
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path

import jssm
from jssm.text.huggingface.writing import write_tokenizer
from tests.folders import CONFIGS, PIECES, sentencepiece_model, shard, write_adapter, write_folder
from tests.formats import fuzz as gguf_fuzz

SECONDS = 10  # of a processor, for one mutation
KINDS = "config", "bytes", "tokenizer", "tensors", "adapter"
VALUES = [
    *gguf_fuzz.VALUES,
    None,
    False,
    10**400,
    float("inf"),
    {},
    [],
    [[]],
    [None, None],
    {"a": {}},
    "\ud800",
    "(",
]
OPTIONAL_KEYS = [
    *("head_dim", "mamba_d_head", "rope_parameters", "rope_scaling", "time_step_limit", "layer_types"),
    *(
        "tie_word_embeddings",
        "eos_token_id",
        "added_tokens_decoder",
        "chat_template",
        "alpha_pattern",
        "type",
    ),
]


def mutated(value, draw):
    """Change one item, at any depth."""
    if not value or not isinstance(value, dict | list) or draw.random() < 0.02:
        alike = [each for each in VALUES if type(each) is type(value)]
        return draw.choice(alike if draw.random() < 0.5 else VALUES)
    if isinstance(value, list):
        i = draw.randrange(len(value))
        return [*value[:i], mutated(value[i], draw), *value[i + 1 :]]
    key = draw.choice(OPTIONAL_KEYS if draw.random() < 0.15 else list(value))
    rest = {name: each for name, each in value.items() if name != key}
    return rest if draw.random() < 0.1 else rest | {key: mutated(value.get(key), draw)}


def mutated_file(path, draw):
    contents = path.read_bytes()
    if path.suffix == ".json":
        return json.dumps(mutated(json.loads(contents), draw)).encode()
    if path.suffix != ".safetensors":
        return gguf_fuzz.damage(contents, len(contents), draw)
    end = 8 + int.from_bytes(contents[:8], "little")
    header = json.dumps(mutated(json.loads(contents[8:end]), draw)).encode()
    return len(header).to_bytes(8, "little") + header + contents[end:]


def checkpoints(root):
    """One of each family, with each kind of tokenizer, sharded or not."""
    folders = {name: write_folder(root / name, config) for name, config in CONFIGS.items()}
    for name in ("jamba", "plamo2", "mamba2"):
        (shard(folders[name]) / "tokenizer.json").unlink()
        (folders[name] / "tokenizer.model").write_bytes(sentencepiece_model(PIECES))
    (folders["mamba2"] / "tokenizer.model").rename(root / "tokenizer.model")
    write_tokenizer(folders["mamba2"], jssm.load_tokenizer(root))  # SentencePiece's as a tokenizer.json
    (folders["plamo2"] / "tokenizer.model").unlink()
    (folders["plamo2"] / "tokenizer.jsonl").write_text("\n".join(map(json.dumps, PIECES)))
    return folders


def fuzz(count, root, before_each=lambda: None):
    folders, outcomes = checkpoints(root), collections.Counter()
    adapter = write_adapter(
        root / "adapter", folders["bamba"], ["q_proj", "in_proj"], rank_pattern={"q_proj": 2}
    )
    for seed in range(count):
        before_each()
        draw, kind = random.Random(seed), ("config", *KINDS)[seed % 6]
        folder = folders["bamba"] if kind == "adapter" else draw.choice(list(folders.values()))
        pattern = {"config": "config.json", "tokenizer": "tokenizer*", "tensors": "model*"}.get(kind, "*")
        path = draw.choice(sorted((adapter if kind == "adapter" else folder).glob(pattern)))
        sound = path.read_bytes()
        path.write_bytes(
            gguf_fuzz.damage(sound, min(len(sound), 3000), draw)
            if kind == "bytes"
            else mutated_file(path, draw)
        )
        try:
            if kind == "adapter":
                jssm.load(folder, lora=adapter)
            else:
                gguf_fuzz.use_model(folder, runs=False)
            outcomes[kind, "read"] += 1
        except jssm.ModelError:
            outcomes[kind, "refused"] += 1
        except Exception as error:
            outcomes[kind, f"CRASHED at seed {seed}, on {path.name}: {error!r:.150}"] += 1
        path.write_bytes(sound)
    return outcomes


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (gguf_fuzz.MEMORY, gguf_fuzz.MEMORY))
    faulthandler.register(signal.SIGPROF, chain=True)  # which ends the process
    with tempfile.TemporaryDirectory() as root:
        outcomes = fuzz(int(sys.argv[1]), Path(root), lambda: signal.setitimer(signal.ITIMER_PROF, SECONDS))
    print(*(f"{kind}: {count} {outcome}" for (kind, outcome), count in sorted(outcomes.items())), sep="\n")
    sys.exit(any("CRASHED" in outcome for _, outcome in outcomes))
