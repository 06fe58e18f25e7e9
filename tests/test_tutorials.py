"""The tutorials are stored with their outputs, and run from top to bottom in a real kernel."""

import base64
import io
import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output
from PIL import Image

from scripts import refresh_tutorials
from scripts.refresh_tutorials import execute_notebook, find_notebooks, find_problems, normalize_notebook

each_notebook = pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
PLOT_SOURCE = "import matplotlib.pyplot as plt\nplt.plot([1, 2]);"


def create_notebook(*outputs):
    """An executed notebook with a transparent plot, followed by `outputs`."""
    buffer = io.BytesIO()
    Image.new("RGBA", (2, 2)).save(buffer, "PNG")
    plot = new_output("display_data", {"image/png": base64.b64encode(buffer.getvalue()).decode()})
    return new_notebook(cells=[new_code_cell(execution_count=1, outputs=[plot, *outputs])])


@each_notebook
def test_notebook_is_stored_with_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    assert find_problems(notebook) == [], f"run python scripts/refresh_tutorials.py {path.stem}"


@each_notebook
def test_notebook_is_indexed_and_ends_with_an_assertion(path):
    cells = nbformat.read(path, as_version=4).cells
    assert f"({path.name})" in (path.parent / "README.md").read_text(encoding="utf-8")
    assert re.search("^assert ", [cell.source for cell in cells if cell.cell_type == "code"][-1], re.MULTILINE)


@pytest.mark.slow
@each_notebook
def test_notebook_runs(path):
    notebook = nbformat.read(path, as_version=4)
    execute_notebook(notebook)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    tracebacks = [line for output in outputs for line in output.get("traceback", [])]
    assert not any(output.output_type == "error" for output in outputs), "\n".join(tracebacks)
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize(
    ("output", "expected_problem"),
    [
        (new_output("stream", text="saved to /home/ada/model"), "a machine path"),
        (new_output("execute_result", {"text/plain": r"C:\Users\ada"}), "a machine path"),
        (new_output("stream", text="2030-01-02 03:04:05 started"), "a timestamp"),
        (new_output("stream", text="(1234.5 samples/s)"), "a speed"),
        (new_output("execute_result", {"text/plain": "<Legend at 0x7f00>"}), "a memory address"),
        (new_output("stream", text="x" * 300_000), "the limit is 300,000"),
        (new_output("error", ename="KeyError", evalue="1", traceback=[]), "raised KeyError"),
    ],
)
def test_unfit_output_is_reported(output, expected_problem):
    [problem] = find_problems(create_notebook(output))
    assert expected_problem in problem


def test_notebook_without_outputs_is_reported():
    problems = find_problems(new_notebook(cells=[new_code_cell("1")]))
    assert problems == ["its cells were not all executed once, in order", "it has no plot"]


def test_normalization_removes_timings_widgets_and_transparency():
    text = "took 01:03, 12,345 samples/s, loss 0.5"
    notebook = create_notebook(
        new_output("display_data", {"text/html": f"<progress></progress>{text}", "text/plain": text}),
        new_output("display_data", {refresh_tutorials.WIDGET_MIME_TYPE: {}}),
        new_output("stream", name="stderr", text='Fontconfig warning: "/usr/share/fontconfig/a.conf", line 6\n'),
        new_output("stream", text="Epoch 1/2: loss 0.5 (12.3 s)\n"),
    )
    notebook.metadata.widgets = notebook.cells[0].metadata.execution = {}
    normalize_notebook(notebook)
    plot, progress_bar, epoch_line = notebook.cells[0].outputs
    assert find_problems(notebook) == []
    assert progress_bar.data["text/plain"] == "done, loss 0.5"
    assert epoch_line.text == "Epoch 1/2: loss 0.5\n"
    image = Image.open(io.BytesIO(base64.b64decode(plot.data["image/png"])))
    assert image.convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 255)


def test_notebooks_are_selected_by_prefix_or_path():
    first, second = find_notebooks()[:2]
    assert find_notebooks([str(second), "01"]) == [first, second]
    with pytest.raises(ValueError, match="starts with '99'"):
        find_notebooks(["01", "99"])


@pytest.mark.slow
def test_only_a_successful_run_replaces_the_notebook(tmp_path):
    path, failure_directory = tmp_path / "example.ipynb", tmp_path / "failures"
    nbformat.write(new_notebook(cells=[new_code_cell(PLOT_SOURCE), new_code_cell("1 / 0")]), path)
    original_bytes = path.read_bytes()
    [problem] = refresh_tutorials.refresh_notebook(path, failure_directory)
    assert "code cell 2 raised ZeroDivisionError" in problem
    assert path.read_bytes() == original_bytes and (failure_directory / path.name).exists()

    nbformat.write(new_notebook(cells=[new_code_cell(PLOT_SOURCE)]), path)
    assert refresh_tutorials.refresh_notebook(path, failure_directory) == []
    assert find_problems(nbformat.read(path, as_version=4)) == []
