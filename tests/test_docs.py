"""Every code block in the docs runs. `.ci/run` runs the README's shell commands, which start these tests."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import jssm
from jssm.cli import main
from tests.files import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("page", "language", "forms"),
    [
        pytest.param(page, language, forms, id=f"{page.name}-{language}-{forms}")
        for page in PAGES
        for language, forms in (("python", "tuned"), ("python", "accelerator"), ("sh", "tuned"))
        if blocks(page, language) and (page.name, language) != ("README.md", "sh")
        if forms == "tuned" or page.name in ("library.md", "engine.md")
    ],
)
def test_the_examples_run(page, language, forms, tmp_path):
    shell = {"python": [sys.executable], "sh": ["bash", "-eo", "pipefail"]}[language]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    setup = ["import jssm.cache; jssm.cache.keep_compiled_programs()"] * (language == "python")
    result = subprocess.run(
        [*shell, "-c", "\n".join(setup + blocks(page, language))],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "JSSM_FORMS": forms},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


def test_the_example_line_gives_a_record_like_the_example():
    line, record = blocks(ROOT / "docs" / "command.md", "json")
    assert (
        json.loads(CliRunner().invoke(main, ["batch"], input=line).stdout).keys() == json.loads(record).keys()
    )


def test_the_api_reference_is_current():
    assert run_python("scripts/api_reference.py").stdout == (ROOT / "docs" / "api.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_printed_model_is_current():
    model = jssm.load(jssm.DEMO)
    assert blocks(ROOT / "docs" / "library.md", "text") == [f"{model}\n{jssm.init_state(model)[0]}\n"]


def test_the_cache_module_needs_no_import_of_its_own():
    assert (
        run_python("-c", "import jssm; print(callable(jssm.cache.keep_compiled_programs))").stdout == "True\n"
    )
