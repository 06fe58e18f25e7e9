"""Records the catalogue's models as a released version exports them, for tests/formats/test_onnx_export.py.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python scripts/record_released_onnx_files.py tests/formats/onnx_by_0.1.0.zip
"""

import argparse
import tempfile
import zipfile
from pathlib import Path

import cntk as C
from tests.formats import catalogue

# Its weights are large enough to go into a file of their own.
EXTERNAL_DATA_MODEL = "external_data"


def export_models(directory: Path) -> None:
    for name in catalogue.MODELS:
        try:
            catalogue.build(name).save(directory / f"{name}.onnx", C.ModelFormat.ONNX)
        except ValueError as error:
            print(f"skipped {name}: {error}")
    model = C.layers.Dense(20, init=0.25)(C.input_variable(20))
    model.save(directory / f"{EXTERNAL_DATA_MODEL}.onnx", C.ModelFormat.ONNX, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    archive_path = parser.parse_args().archive
    print(f"exporting with {Path(catalogue.__file__).parents[2]}")
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(archive_path, "w", zipfile.ZIP_LZMA) as archive:
        export_models(Path(directory))
        for path in sorted(Path(directory).iterdir()):
            archive.write(path, path.name)


if __name__ == "__main__":
    main()
