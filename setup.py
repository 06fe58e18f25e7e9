"""The build step that pyproject.toml cannot express."""

import ast
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


def is_reexporting_package(source_path: Path) -> bool:
    """Whether this is an `__init__.py` without definitions, so that a stub beside it hides nothing."""
    statements = ast.parse(source_path.read_text(encoding="utf-8")).body
    has_definitions = any(isinstance(each, ast.FunctionDef | ast.ClassDef) for each in statements)
    return source_path.name == "__init__.py" and not has_definitions


class BuildWithModulePaths(build_py):
    """Copies the generated modules of `cntk/` into `cntk_layers/`, for editors and type checkers.

    `cntk_layers.compat` registers paths such as `cntk_layers.io` at run time, and adds names to existing packages.
    Python never executes the copies.
    """

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        sources = {
            f"{package}.{module}".removesuffix(".__init__"): Path(filename)
            for package, module, filename in self.find_all_modules()
        }
        for name, generated_path in sources.items():
            if not name.startswith("cntk."):
                continue
            real_name = name.replace("cntk", "cntk_layers", 1)
            if real_name not in sources:
                destination = Path(self.build_lib, "cntk_layers", generated_path.relative_to("cntk"))
            elif is_reexporting_package(sources[real_name]):
                destination = Path(self.build_lib, *real_name.split("."), "__init__.pyi")
            else:
                continue
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(generated_path, destination)


setup(cmdclass={"build_py": BuildWithModulePaths})
