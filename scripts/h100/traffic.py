"""The kernels that a compiled GPU program launches, and the bytes that each moves, from its HLO text.

An operand counts as read once and a result as written once, whatever the caches hold. Within a fusion, a
slice or gather reads only what it gives, and an update in place writes only what changes. A custom call reads
all of each operand. A loop of unknown length counts once, and a conditional not at all.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_NO_LAUNCH = frozenset(
    "parameter constant tuple get-tuple-element bitcast after-all partition-id opt-barrier conditional "  # noqa: SIM905
    "fusion-done async-done copy-done".split()
)
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<shape>\(.*?\)|\S+) "
    r"(?P<opcode>[a-z\-]+)\((?P<operands>.*?)\)(?:, (?P<rest>.*))?"
)


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def called(self, role: str) -> str:
        return re.findall(rf"\b{role}=%([\w.\-]+)", self.attributes)[0]


Computation = dict[str, Instruction]


class Launch(NamedTuple):
    instruction: Instruction
    bytes: float


def launches(text: str) -> list[Launch]:
    """List a program's launches in order, with those of a loop once for each turn."""
    computations = _parse(text)

    def within(name: str) -> Iterator[Launch]:
        body = computations[name]
        for each in body.values():
            if each.opcode == "while":
                yield from list(within(each.called("body"))) * (_trip_count(each) or 1)
            elif each.opcode == "call":
                yield from within(each.called("to_apply"))
            elif each.opcode in ("fusion", "fusion-start"):
                yield Launch(each, _moved_by_fusion(computations[each.called("calls")]))
            elif each.opcode not in _NO_LAUNCH:
                has_workspace = "__cublas" in each.attributes
                written = _size(each.shape.split(", s8[")[0] if has_workspace else each.shape)
                yield Launch(each, written + sum(_size(body[operand].shape) for operand in each.operands))

    return list(within("ENTRY"))


def host_waits(text: str) -> int:
    """Count the conditionals and the loops of unknown length, for which the GPU waits on the host."""
    every = (each for body in _parse(text).values() for each in body.values())
    return sum(
        each.opcode == "conditional" or (each.opcode == "while" and not _trip_count(each)) for each in every
    )


def _parse(text: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    body: Computation = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if opening := re.fullmatch(r"(ENTRY )?%(\S+) .*\{", line):
            body = computations["ENTRY" if opening[1] else opening[2]] = {}
        elif found := _INSTRUCTION.fullmatch(line):
            name, operands = found["name"], re.findall(r"%([\w.\-]+)", found["operands"])
            body[name] = Instruction(name, found["shape"], found["opcode"], operands, found["rest"] or "")
    return computations


def _trip_count(loop: Instruction) -> int | None:
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    return int(known[1]) if known else None


def _size(shape: str) -> float:
    """Count the bytes of an array or a tuple, such as `(f32[8,128], s4[64])`."""
    arrays = re.findall(r"\b(?:pred|(?:[suf]|bf)(\d+)(?:e\dm\d\w*)?)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)


def _moved_by_fusion(fused: Computation) -> float:
    def read(source: Instruction) -> float:
        total = 0.0
        for user in (each for each in fused.values() if source.name in each.operands):
            is_first = user.operands[0] == source.name
            if user.opcode == "bitcast":
                total += read(user)
            elif is_first and user.opcode in ("slice", "dynamic-slice", "gather"):
                total += _size(user.shape)
            elif not (is_first and user.opcode == "dynamic-update-slice"):
                return _size(source.shape)
        return min(total, _size(source.shape))

    def written(result: Instruction) -> float:
        if result.opcode in ("tuple", "bitcast"):
            return sum(written(fused[operand]) for operand in result.operands)
        return _size((fused[result.operands[1]] if result.opcode == "dynamic-update-slice" else result).shape)

    *_, root = fused.values()
    return written(root) + sum(read(each) for each in fused.values() if each.opcode == "parameter")
