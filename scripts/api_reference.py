"""Print docs/api.md, from the signatures and docstrings of the public names."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import jssm
from jssm import analysis, kernels, text
from jssm.engine.requests import Completion, Score

PREAMBLE = """# API reference

`python scripts/api_reference.py` writes this page from the docstrings. T is tokens, V the vocabulary, d the
model's width, C channels, K taps, H heads, P head width, N state size and G groups.
"""
INTERNAL = (
    *(
        "empty_state",
        "chunk_size",
        "require_weights",
        "mix",
        "embed",
        "panels",
        "planes",
        "checked",
        "cuts",
        "restricts",
        "resized",
        "join",
    ),
    *("run_jobs", "run_in_order", "spell", "has_vocabulary", "is_special", "is_control"),
)


def signature(name: str, value: Any) -> str:
    """Without the annotations, which an editor shows."""
    if isinstance(value, property) or not callable(value) or value is jssm.ModelError:
        return name
    given = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in given])
    return name + re.sub(r"<class 'jax.numpy.(\w+)'>", r"\1", str(bare))


def describe(name: str, value: Any) -> Iterator[str]:
    yield textwrap.fill(signature(name, value), 110, subsequent_indent=" " * 8)
    if value.__doc__ and not (dataclasses.is_dataclass(value) and value.__doc__.startswith(f"{name}(")):
        yield textwrap.indent(inspect.cleandoc(value.__doc__), "    ")
    own_classes = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("jssm")]
    for member in dict.fromkeys(name for each in own_classes for name in vars(each)):
        found, public = getattr(value, member), member == "__matmul__" or not member.startswith("_")
        if public and member not in INTERNAL and (callable(found) or isinstance(found, property)):
            yield from (textwrap.indent(line, "    ") for line in describe(f".{member}", found))


def section(title: str, values: dict[str, Any]) -> str:
    entries = ("\n".join(describe(name, value)) for name, value in values.items() if callable(value))
    return f"## {title}\n\n```text\n" + "\n\n".join(entries) + "\n```\n"


def page() -> str:
    modules = (
        section(
            f"`{module.__name__}`",
            {name: getattr(module, name) for name in module.__all__ if name not in known},
        )
        for module, known in [(jssm, ()), (text, jssm.__all__), (analysis, ()), (kernels, ())]
    )
    return "\n".join(
        [PREAMBLE, *modules, section("What `Engine` gives", {"Completion": Completion, "Score": Score})]
    )


if __name__ == "__main__":
    print(page(), end="")
