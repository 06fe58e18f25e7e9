"""Moves every model of tests/formats/catalogue.py between CNTK 2.7 and cntk_layers, and compares outputs and names.

    python scripts/compare_model_files.py ORIGINAL_PYTHON [--record] [MODEL ...]

Both interpreters run this file, so it keeps to Python 3.6. `--record` also stores the original's files and results
as the tests' fixture.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests" / "formats"
OUR_FIXTURE = "saved_by_0.1.0.zip"


def check(catalogue, function, directory, name):
    expected = json.loads((directory / (name + ".json")).read_text())
    for key, value in catalogue.names(function).items():
        assert value == expected[key], f"{key}: {value} != {expected[key]}"
    catalogue.assert_equal_outputs(catalogue.evaluate(function), expected["values"])


def original_saves(catalogue, directory, name):
    function = catalogue.build(name)
    function.save(str(directory / (name + ".model")))
    function = catalogue.C.load_model(str(directory / (name + ".model")))
    (directory / (name + ".json")).write_text(
        json.dumps(dict(catalogue.names(function), values=catalogue.evaluate(function)))
    )


def ours_loads(catalogue, directory, name):
    function = catalogue.C.load_model(directory / (name + ".model"))
    function.save(directory / (name + ".resaved"))
    check(catalogue, function, directory, name)


def ours_builds(catalogue, directory, name):
    function = catalogue.build(name)
    for parameter in function.parameters:
        parameter.value = parameter.value * 0
    function.restore(directory / (name + ".model"))
    function.save(directory / (name + ".built"))
    check(catalogue, catalogue.C.load_model(directory / (name + ".built")), directory, name)


def original_loads_resaved(catalogue, directory, name):
    check(catalogue, catalogue.C.load_model(str(directory / (name + ".resaved"))), directory, name)


def original_loads_built(catalogue, directory, name):
    check(catalogue, catalogue.C.load_model(str(directory / (name + ".built"))), directory, name)


STAGES = [original_saves, ours_loads, ours_builds, original_loads_resaved, original_loads_built]


def run_stage(stage, directory, names):
    # Under the name that the tests use, since files hold the module of a user function.
    spec = importlib.util.spec_from_file_location("tests.formats.catalogue", TESTS / "catalogue.py")
    catalogue = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(catalogue)

    def passes(name):
        try:
            stage(catalogue, directory, name)
        except Exception as error:
            print(f"  {name}: {type(error).__name__}: {' '.join(str(error).split('[CALL STACK]')[0].split())[:600]}")
            return False
        return True

    def passes_in_a_fork(name):
        # The original aborts on some faults.
        if os.fork() == 0:
            os._exit(0 if passes(name) else 1)
        status = os.wait()[1]
        if os.WIFSIGNALED(status):
            print(f"  {name}: crashed")
        return status == 0

    results = list(
        map(passes_in_a_fork if stage.__name__.startswith("original") else passes, names or catalogue.MODELS)
    )
    print(f"{stage.__name__}: {sum(results)} of {len(results)}")
    return all(results)


def record(directory, fixture, suffixes):
    with zipfile.ZipFile(TESTS / fixture, "w", zipfile.ZIP_LZMA) as archive:
        for path in sorted(directory.iterdir()):
            if path.suffix in suffixes:
                archive.write(path, path.stem + suffixes[path.suffix])


def main(original, *arguments):
    names, failed = [name for name in arguments if name != "--record"], False
    with tempfile.TemporaryDirectory() as directory:
        for index, stage in enumerate(STAGES):
            is_original = stage.__name__.startswith("original")
            command = [original if is_original else sys.executable, "-u", __file__, "--stage", str(index), directory]
            environment = dict(os.environ, PYTHONPATH="" if is_original else str(ROOT))
            noise = subprocess.DEVNULL if is_original else None
            failed |= bool(subprocess.call(command + names, env=environment, stderr=noise))
        if "--record" in arguments:
            record(Path(directory), "saved_by_cntk.zip", {".model": ".model", ".json": ".json"})
            # The files of a release are recorded once, and later versions must open them.
            if not (TESTS / OUR_FIXTURE).exists():
                record(Path(directory), OUR_FIXTURE, {".built": ".model"})
    return failed


if __name__ == "__main__":
    if sys.argv[1] == "--stage":
        sys.exit(not run_stage(STAGES[int(sys.argv[2])], Path(sys.argv[3]), sys.argv[4:]))
    sys.exit(main(*sys.argv[1:]))
