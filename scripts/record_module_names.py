"""Records `dir()` of each public module of CNTK 2.7. Run it with a Python that has the original:

python scripts/record_module_names.py tests/compat/module_names.json
"""

import importlib
import json
import pkgutil
import sys

import cntk

#: docs/differences.md lists these as not provided. The C++ layer is compared by hand: its conventions differ.
EXCLUDED = ("deeprl", "crosstalkcaffe", "crosstalk_tensorflow", "sample_installer", "cntk_py", "tests", "conftest")


def main():
    names = {"cntk": dir(cntk)}
    for _, path, _ in pkgutil.walk_packages(cntk.__path__, "cntk.", onerror=lambda path: None):
        if not any(part in path for part in EXCLUDED):
            names[path] = dir(importlib.import_module(path))
    public = {path: " ".join(name for name in listing if not name.startswith("__")) for path, listing in names.items()}
    with open(sys.argv[1], "w") as file:
        json.dump(public, file, indent=0, sort_keys=True)


if __name__ == "__main__":
    main()
