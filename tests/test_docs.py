"""The manual stays true: its code runs, its links lead somewhere, and every public name has a docstring."""

import functools
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cntk as C

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
UNRUN_BLOCK = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)


def extract_program(page):
    """A page's Python blocks, each on the lines where it stands, so that a traceback points into the page."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in PYTHON_BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


def run_python(*arguments, directory):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    done = subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if extract_program(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    (tmp_path / f"{page.stem}_page.py").write_text(extract_program(page), encoding="utf-8")
    run_python(f"{page.stem}_page.py", directory=tmp_path)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("tutorials/*.md")], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?![a-z]+:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_todays_spellings_exist():
    names = set(re.findall(r"\bC\.([\w.]*\w)", (ROOT / "docs" / "moving-from-cntk.md").read_text(encoding="utf-8")))
    found = {
        name: functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), C) for name in names
    }
    assert len(found) > 30 and [name for name, item in found.items() if item is None] == []


def test_only_code_for_pytorch_or_keras_is_left_unrun():
    # The blocks of architecture.md are excerpts of the source.
    pages = [page for page in PAGES if page.name != "architecture.md"]
    blocks = [block for page in pages for block in UNRUN_BLOCK.findall(page.read_text(encoding="utf-8"))]
    assert [block for block in blocks if not re.search(r"^import (torch|keras)\b", block, re.MULTILINE)] == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_line_counts_are_those_of_the_programs():
    comparison = (ROOT / "docs" / "coming-from-pytorch.md").read_text(encoding="utf-8").partition("## A whole job")[2]
    ours = PYTHON_BLOCK.findall((ROOT / "docs" / "fit.md").read_text(encoding="utf-8"))[1:3]
    counts = [len(block.splitlines()) for block in [*ours, *UNRUN_BLOCK.findall(comparison)]]
    for library, training, prediction in zip(
        ["cntk_layers", "Keras 3", "PyTorch"], counts[::2], counts[1::2], strict=True
    ):
        assert f"| {library} | {training} | {prediction} | {training + prediction} |" in comparison


@pytest.fixture
def import_extension(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    return lambda name: importlib.import_module(f"_extensions.{name}")


def test_every_public_name_has_a_docstring(import_extension):
    public_api = import_extension("public_api")
    members = {name: member for page in public_api.collect_members().values() for name, member in page.items()}
    for name, member in list(members.items()):
        members |= {f"{name}.{each}": getattr(member, each) for each in public_api.list_attributes(member)}
    assert len(members) > 500
    assert [name for name, member in members.items() if not inspect.getdoc(member)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("docstring", "expected"),
    [
        ("Takes `Value`s, *args and |x|.", r"Takes \ ``Value``\ s, \*args and \|x\|."),
        ("Summary.\n\nReturns:\n    Two outputs: a and b.", ":returns: Two outputs: a and b."),
        ("Summary.\n\n>>> 2 * 3\n6", ">>> 2 * 3"),
    ],
)
def test_docstrings_keep_their_text_in_the_reference(import_extension, docstring, expected):
    assert expected in import_extension("api_reference").convert_to_rst(docstring)
