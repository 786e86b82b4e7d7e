import re

import pytest

from tests.files import ROOT


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "logits"),
        ("docs/library.md", "sensitivity"),
        ("docs/engine.md", "rest"),
        ("docs/analysis.md", "tuned"),
    ],
)
def test_the_examples_run(page, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert result in names
