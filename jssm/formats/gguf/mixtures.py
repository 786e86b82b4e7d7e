"""Which tensor type each matrix has in a file that is named for one, such as Q4_K_M."""

from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.formats.gguf.packing import HELD_AS, READABLE, fitting_type
from jssm.formats.gguf.tensor_types import TENSOR_TYPES
from jssm.formats.gguf.writer import WRITABLE

MIXTURES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}
"""The main type of each mixture that gives some layers more bits. That type's name means the mixture too."""

FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
FALLBACKS |= dict.fromkeys(("Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0")
FALLBACKS |= {name: "IQ4_NL" for name in READABLE if name.startswith("IQ")}
"""The type with blocks of 32 that stands in where rows are not whole blocks of 256."""

_VALUE_PROJECTIONS = "attn_v.weight", "attn_qkv.weight"


def mixed_type(file: Checkpoint, mixture: str, name: str, columns: int) -> str:
    """Give the type of the next matrix of a file that holds the earlier ones.

    A type that jssm can write serves every matrix, as in `save`. Any other follows llama.cpp's quantizer: the
    head is Q6_K, as are some layers of `MIXTURES`. Its further rules, for fewer than 4 bits, for the IQ types
    and for models of exactly 8 experts, are left out.
    """
    main = MIXTURES.get(mixture, mixture)
    if main not in READABLE:
        known = ", ".join(sorted(READABLE | MIXTURES.keys()))
        raise ValueError(f"there is no matrix type {mixture}: choose from {known}")
    if main in (*WRITABLE, *HELD_AS):
        return fitting_type(name, main, columns)
    is_head = name == ("output.weight" if file.has("output.weight") else "token_embd.weight")
    wanted = "Q6_K" if is_head or (main in MIXTURES.values() and _gets_more_bits(file, name)) else main
    if columns % TENSOR_TYPES[wanted].block_weights:
        wanted = FALLBACKS.get(wanted, wanted)
    return fitting_type(name, wanted, columns)


def _gets_more_bits(file: Checkpoint, name: str) -> bool:
    """Pick the first and last eighth of the value and down projections, and every third between them."""
    earlier = file.tensors.keys() - {name}
    if name.endswith(_VALUE_PROJECTIONS):
        index = sum(each.endswith(_VALUE_PROJECTIONS) for each in earlier)
        count = sum(map(bool, file.per_layer("attention.head_count_kv")))
    elif "ffn_down" in name:
        # Without experts llama.cpp counts the matrices, even if some layers have none.
        by_layer = file.keys.get("expert_count", 0) > 1
        index = int(name.split(".")[1]) if by_layer else sum(x.endswith("ffn_down.weight") for x in earlier)
        count = file.layer_count
    else:
        return False
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
