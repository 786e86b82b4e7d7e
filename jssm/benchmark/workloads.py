"""The jobs that both sides are timed on."""

import dataclasses
from typing import Literal

STRIDE = 17
"""Between the token ids of neighbouring sequences, which must differ to reach different experts."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """`calls` calls, each feeding `length` tokens to each of `sequences`, after `context` untimed ones."""

    length: int = 1
    sequences: int = 1
    calls: int = 1
    context: int = 0
    all_logits: bool = False
    through: Literal["jit", "python", "engine"] = "jit"  # without Engine, prompts are read from Python

    @property
    def tokens(self) -> int:
        return self.sequences * self.length * self.calls

    @property
    def capacity(self) -> int:
        return self.context + self.length * self.calls


HEADLINE = {
    "prefill 512": Workload(length=512),
    "decode": Workload(calls=32),
    "decode x16": Workload(sequences=16, calls=16),
}

SWEEP = HEADLINE | {
    "decode from Python": Workload(calls=32, through="python"),
    "decode by Engine": Workload(calls=64, through="engine"),
    **{f"prefill {length}": Workload(length=length) for length in (1, 7, 64, 8192)},
    **{f"decode x{count}": Workload(sequences=count, calls=8) for count in (2, 5, 64)},
    "all logits 512": Workload(length=512, all_logits=True),
    "score 512 by Engine": Workload(length=512, all_logits=True, through="engine"),
    "prefill 512 after 4096": Workload(length=512, context=4096),
    "decode after 4096": Workload(calls=32, context=4096),
}
