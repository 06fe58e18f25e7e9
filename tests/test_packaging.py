import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts).removeprefix("cntk_layers").strip(".")
        for directory in ("cntk_layers", "readers", "learners")
        for path in (ROOT / directory).rglob("*.py")
    }
    aliases = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "cntk").rglob("*.py")}
    assert sorted(listed) == sorted([*aliases, *(f"cntk_layers.{name}".strip(".") for name in found)])


@pytest.mark.slow
def test_an_installed_wheel_trains_beside_a_users_own_readers_module(site_packages, tmp_path):
    (tmp_path / "readers.py").write_text("MINE = True\n")
    (tmp_path / "data.ctf").write_text("|x 1 2 |y 1\n|x 2 1 |y 0\n")
    (tmp_path / "program.py").write_text(
        f"import sys; sys.path.insert(1, {str(site_packages)!r})\n"
        "import cntk as C, readers\n"
        "from cntk.io import CTFDeserializer, MinibatchSource, StreamDef, StreamDefs\n"
        "source = MinibatchSource(CTFDeserializer('data.ctf', StreamDefs(x=StreamDef('x', 2), y=StreamDef('y', 1))))\n"
        "x, y = C.input_variable(2), C.input_variable(1)\n"
        "model = C.layers.Dense(1)(x)\n"
        "trainer = C.Trainer(model, (C.squared_error(model, y), None), C.sgd(model.parameters, 0.1))\n"
        "for _ in range(200):\n"
        "    trainer.train_minibatch(source.next_minibatch(2, {x: source.streams.x, y: source.streams.y}))\n"
        "print(readers.MINE, trainer.previous_minibatch_loss_average < 1e-3, C.io.__file__)\n"
    )
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"True True {site_packages}")


def list_source_modules():
    modules = {}
    for directory in ("cntk_layers", "readers", "learners"):
        for path in (ROOT / directory).rglob("*.py"):
            parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
            modules[".".join(parts if directory == "cntk_layers" else ["cntk_layers", *parts])] = path
    return modules


def test_only_the_graph_package_has_import_cycles():
    """Imports inside functions and under TYPE_CHECKING count too."""
    modules, imports = list_source_modules(), {}
    for name, path in modules.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                imported.update(each if each in modules else node.module for each in submodules)
        if not name.startswith("cntk_layers.graph."):
            imports[name] = imported & modules.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300


def test_the_repository_has_no_symbolic_links():
    """Git for Windows checks them out as text files."""
    directories = ("cntk_layers", "readers", "learners", "tests", "scripts", "benchmarks")
    assert [path for directory in directories for path in (ROOT / directory).rglob("*") if path.is_symlink()] == []
