"""Executes the tutorials and stores them with their outputs:

python scripts/refresh_tutorials.py [04 07_sequence tutorials/12_reinforcement_learning.ipynb ...]

A notebook is named by its path or by a prefix of its file name. The default is all of them. If one raises an error or
is not fit to commit, its file stays unchanged, and the executed copy is written to build/tutorials/.
"""

from __future__ import annotations

import argparse
import base64
import io
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from PIL import Image

from cntk_layers.files import atomic_write

ROOT = Path(__file__).resolve().parent.parent
MAX_NOTEBOOK_BYTES = 300_000
CELL_TIMEOUT_SECONDS = 1800
NOTEBOOK_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
#: The elapsed time and the speed in the last frame of a `ProgressBar`.
PROGRESS_TIMING = re.compile(r"took [\d:]+(, [\d,]+ samples/s)?")
#: The duration at the end of the line that `fit` prints for an epoch.
EPOCH_TIMING = re.compile(r"^(Epoch \d+/\d+: .*) \([\d.]+ s\)$", re.MULTILINE)
#: Graphviz's copy of Fontconfig warns about the configuration files of newer versions.
FONTCONFIG_WARNING = re.compile(r"^Fontconfig warning: .*\n?", re.MULTILINE)
#: Text that depends on the machine or on the time of the run.
FORBIDDEN_TEXT = {
    "a machine path": re.compile(r"(?<![\w./<])/(home|Users|root|tmp|var|usr|opt|work|mnt|private)/|\b[A-Z]:\\"),
    "a timestamp": re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d"),
    "a speed": re.compile(r"\d (samples|it|[kMG]?B)/s"),
    "a memory address": re.compile(r" at 0x[0-9a-f]+"),
}


def find_notebooks(names: list[str] | None = None) -> list[Path]:
    """Return the tutorials whose file names start with one of `names`, or all of them."""
    paths = sorted(ROOT.glob("tutorials/*.ipynb"))
    prefixes = tuple(Path(name).name for name in names or [""])
    for prefix in prefixes:
        if not any(path.name.startswith(prefix) for path in paths):
            raise ValueError(f"no notebook in tutorials/ starts with {prefix!r}")
    return [path for path in paths if path.name.startswith(prefixes)]


def execute_notebook(notebook: NotebookNode) -> None:
    """Replace the outputs of `notebook`, in a temporary directory. Execution stops at the first error output."""
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    # The kernel is the first `python` on the path.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    # The Hugging Face hub's download bars would show speeds, and tqdm warns if ipywidgets is not installed.
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore:IProgress not found"}
    client = NotebookClient(notebook, timeout=CELL_TIMEOUT_SECONDS, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as directory:
        environment |= {"PYTHONPATH": str(ROOT), "TMPDIR": directory}
        try:
            client.execute(cwd=directory, env=environment)
        except CellExecutionError:
            # The error is now among the outputs, where `find_problems` reports it.
            pass


def compress_png(encoded_image: str) -> str:
    """Return a Base64 PNG with a palette of 256 colours, on an opaque white background."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded_image))).convert("RGBA")
    opaque_image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    buffer = io.BytesIO()
    opaque_image.quantize(256, Image.Quantize.MAXCOVERAGE).save(buffer, "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def normalize_notebook(notebook: NotebookNode) -> None:
    """Remove metadata, widgets and timings, which differ from run to run, and compress the plots."""
    notebook.metadata = nbformat.from_dict(NOTEBOOK_METADATA)
    for cell in notebook.cells:
        cell.metadata = nbformat.from_dict({"tags": cell.metadata.tags} if "tags" in cell.metadata else {})
        if cell.cell_type != "code":
            continue
        for output in cell.outputs:
            if output.output_type == "stream":
                output.text = EPOCH_TIMING.sub(r"\1", FONTCONFIG_WARNING.sub("", output.text))
            bundle = output.get("data", {})
            if "<progress" in bundle.get("text/html", ""):
                bundle.update({mime_type: PROGRESS_TIMING.sub("done", text) for mime_type, text in bundle.items()})
            if "image/png" in bundle:
                bundle["image/png"] = compress_png(bundle["image/png"])
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("text") != "" and WIDGET_MIME_TYPE not in output.get("data", {})
        ]


def serialize_notebook(notebook: NotebookNode) -> bytes:
    return (nbformat.writes(notebook) + "\n").encode()


def find_problems(notebook: NotebookNode) -> list[str]:
    """Return the reasons why an executed `notebook` is not fit to commit."""
    problems = []
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code_cells for output in cell.outputs]
    if [cell.execution_count for cell in code_cells] != list(range(1, len(code_cells) + 1)):
        problems.append("its cells were not all executed once, in order")
    if not any("image/png" in output.get("data", {}) for output in outputs):
        problems.append("it has no plot")
    if (byte_count := len(serialize_notebook(notebook))) > MAX_NOTEBOOK_BYTES:
        problems.append(f"it has {byte_count:,} bytes, and the limit is {MAX_NOTEBOOK_BYTES:,}")
    if "widgets" in notebook.metadata or any("execution" in cell.metadata for cell in code_cells):
        problems.append("its metadata has widget state or execution times")
    for number, cell in enumerate(code_cells, 1):
        for output in cell.outputs:
            if output.output_type == "error":
                problems.append(f"code cell {number} raised {output.ename}: {output.evalue}")
            bundle = output.get("data", {"text/plain": output.get("text", "")})
            text = "\n".join(str(content) for mime_type, content in bundle.items() if mime_type != "image/png")
            for description, pattern in FORBIDDEN_TEXT.items():
                if match := pattern.search(text):
                    problems.append(f"code cell {number} shows {description}: {text[match.start() :][:80]!r}")
    return problems


def refresh_notebook(path: Path, failure_directory: Path) -> list[str]:
    """Execute the notebook at `path` and store it there. If it has problems, store it in `failure_directory`."""
    notebook = nbformat.read(path, as_version=4)
    execute_notebook(notebook)
    normalize_notebook(notebook)
    problems = find_problems(notebook)
    output_path = failure_directory / path.name if problems else path
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output_path) as file:
        file.write(serialize_notebook(notebook))
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="paths of notebooks, or prefixes of their file names")
    try:
        paths = find_notebooks(parser.parse_args().names)
    except ValueError as error:
        parser.error(str(error))
    failure_count = 0
    for path in paths:
        problems = refresh_notebook(path, ROOT / "build" / "tutorials")
        status = "not stored; see build/tutorials/" if problems else f"{path.stat().st_size:,} bytes"
        print(f"{path.name}: {status}", *problems, sep="\n  ", flush=True)
        failure_count += bool(problems)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
