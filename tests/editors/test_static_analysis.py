"""What editors and type checkers see of an installed wheel."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jedi
import pytest

from scripts import generate_stubs

TYPED_PROGRAM = Path(__file__).with_name("typed_program.py")
#: A line with a mistake -> a part of mypy's message.
MISTAKES = {
    "C.layers.Dense(3, activaton=C.relu)": 'Unexpected keyword argument "activaton"',
    "C.layers.Dense(3).predict([[1]], batchsize=2)": 'Unexpected keyword argument "batchsize"',
    "C.layers.Dense(3).eval(as_nmpy=False)": 'Unexpected keyword argument "as_nmpy"',
    "C.layers.Dense(3).grad([[1]], wrts=[])": 'Unexpected keyword argument "wrts"',
    "C.softmax([1], axes=0)": 'Unexpected keyword argument "axes"',
    "C.layers.Dense(2.5)": 'incompatible type "float"',
    "C.layers.Dense(3, activation='relu')": 'incompatible type "str"',
    "C.layers.Dense(3).clone('share', [])": 'incompatible type "list[Never]"',
    "C.Value.one_hot([[1]], 2.5)": 'to "one_hot" of "Value" has incompatible type',
    "C.layers.Dens": 'no attribute "Dens"',
    "C.reul": 'no attribute "reul"',
}


def test_generated_files_are_current():
    actual = {file: file.read_text(encoding="utf-8") for file in generate_stubs.list_generated_files()}
    outdated_files = sorted({str(file) for file, _ in actual.items() ^ generate_stubs.render_files().items()})
    assert not outdated_files, "run python scripts/generate_stubs.py"


def test_generated_modules_are_never_imported():
    for path in filter(None, generate_stubs.list_module_paths()):
        __import__(f"cntk.{path}")
        assert sys.modules[f"cntk.{path}"] is sys.modules[f"cntk_layers.{path}"]


@pytest.mark.slow
def test_the_typed_program_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(TYPED_PROGRAM)
    assert capsys.readouterr().out == "2 2\n"


def list_public_imports():
    """An import of each of our own names from each public module path, under both package names."""
    for path in generate_stubs.list_module_paths():
        module = generate_stubs.import_module(path)
        # Under `cntk_layers`, tools read the source of such a module, without the names that it gains at run time.
        is_source_module = module.__name__ == f"cntk_layers.{path}" and module in generate_stubs.parse_source_modules()
        is_read_from_source = is_source_module and not hasattr(module, "__path__")
        for name in generate_stubs.list_exported_names(path):
            if not name.startswith("_") and (definition := generate_stubs.find_definition(vars(module)[name], name)):
                suffix = f".{path}" if path else ""
                yield f"from cntk{suffix} import {name}"
                if not is_read_from_source or definition[0] == module.__name__:
                    yield f"from cntk_layers{suffix} import {name}"


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    shutil.copy(TYPED_PROGRAM, directory)
    (directory / "mistakes.py").write_text("\n".join(["import cntk as C", *MISTAKES]))
    imports = (f"{statement} as name_{index}" for index, statement in enumerate(list_public_imports()))
    (directory / "names.py").write_text("\n".join(imports))
    return directory


def run_checker(arguments, directory, site_packages):
    """Return the output of a type checker, which must have found the errors in mistakes.py."""
    # The second variable stops Pyright's launcher from asking PyPI for a newer version.
    environment = {**os.environ, "PYTHONPATH": str(site_packages), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", *arguments, "."]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def mypy_errors(user_directory, site_packages):
    output = run_checker(["mypy", "--strict", "--no-error-summary"], user_directory, site_packages)
    return [line for line in output.splitlines() if ": error: " in line]


@pytest.fixture(scope="module")
def pyright_diagnostics(user_directory, site_packages):
    """The file name, line index and message of each error and warning."""
    output = run_checker(["pyright", "--outputjson", "--pythonpath", sys.executable], user_directory, site_packages)
    diagnostics = json.loads(output)["generalDiagnostics"]
    return [(Path(each["file"]).name, each["range"]["start"]["line"], each["message"]) for each in diagnostics]


@pytest.mark.slow
def test_correct_programs_pass_pyright(pyright_diagnostics):
    assert [diagnostic for diagnostic in pyright_diagnostics if diagnostic[0] != "mistakes.py"] == []


@pytest.mark.slow
def test_pyright_flags_mistakes(pyright_diagnostics):
    line_indices = {index for filename, index, _ in pyright_diagnostics if filename == "mistakes.py"}
    assert [mistake for index, mistake in enumerate(MISTAKES, 1) if index not in line_indices] == []


@pytest.mark.slow
def test_correct_programs_pass_strict_mypy(mypy_errors):
    assert [error for error in mypy_errors if not error.startswith("mistakes.py")] == []


@pytest.mark.slow
@pytest.mark.parametrize("expected", MISTAKES.values())
def test_mypy_flags_mistakes(mypy_errors, expected):
    assert any(expected in error for error in mypy_errors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import cntk as C\nC.", {"layers", "io", "relu", "sequence", "Trainer", "adam", "callbacks"}),
        ("import cntk as C\nC.layers.", {"Dense", "Convolution2D", "Sequence", "default_options"}),
        ("import cntk_layers as C\nC.layers.", {"Dense", "Convolution2D", "Sequence", "default_options"}),
        ("import cntk_layers as C\nC.io.", {"MinibatchSource", "transforms"}),
        ("from cntk_layers.io import ", {"MinibatchSource", "CTFDeserializer"}),
        ("from cntk_layers.io.transforms import crop\ncrop(", {"crop_type="}),
        ("from cntk.layers import Dense\nDense(3).find_by_name('x').", {"clone", "outputs"}),
        ("from cntk.ops.sequence import ", {"past_value", "input_variable"}),
        ("from cntk.layers import Dense\nDense(3, ", {"activation=", "init_bias="}),
        ("from cntk.layers import Dense\nDense(3).", {"eval", "save", "fit", "evaluate", "predict", "eval_chunk"}),
        ("from cntk.layers import Embedding\nEmbedding(", {"shape=", "weights="}),
        ("from cntk.layers import Dense\nDense(3).grad(", {"at=", "wrt="}),
        ("from cntk.layers import Dense\nDense(3).fit(", {"loss=", "epochs="}),
    ],
)
def test_jedi_completes(site_packages, tmp_path, source, expected):
    project = jedi.Project(tmp_path, sys_path=[str(site_packages)])
    script = jedi.Script(source, path=tmp_path / "program.py", project=project)
    assert expected <= {completion.name for completion in script.complete()}
