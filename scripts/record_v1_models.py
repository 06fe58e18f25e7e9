"""Records the version 1 fixture, tests/formats/v1/recorded.zip. Run it with CNTK 2.7's Python 3.6:

    CNTK_PYTHON scripts/record_v1_models.py

For each file of tests/formats/v1/networks.py, it stores the names and values of the model that CNTK loads, and for
some that model as version 2. For each model of legacy_models.py, it stores CNTK's legacy file and the model's values.
"""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import cntk as C
from cntk.debugging import save_as_legacy_model

ROOT = Path(__file__).resolve().parent.parent


def main():
    # After the import of cntk, which the root would shadow.
    sys.path.append(str(ROOT))
    from tests.formats import catalogue
    from tests.formats.v1 import legacy_models, networks

    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "model.dnn")
        with zipfile.ZipFile(str(ROOT / "tests/formats/v1/recorded.zip"), "w", zipfile.ZIP_LZMA) as archive:
            results = {}
            for name, data in networks.FILES.items():
                Path(path).write_bytes(data)
                model = C.load_model(path)
                results[name] = {"names": catalogue.names(model), "values": legacy_models.evaluate_outputs(model)}
                if name in networks.RESAVED_NAMES:
                    model.save(path)
                    archive.write(path, name + ".model")
            for name, create_outputs in legacy_models.MODELS.items():
                model = legacy_models.build_model(create_outputs)
                save_as_legacy_model(model, path)
                archive.write(path, name + ".dnn")
                results[name] = {"values": legacy_models.evaluate_outputs(model)}
            save_as_legacy_model(C.combine(legacy_models.create_attribute_ops()), path)
            archive.write(path, "attribute_ops.dnn")
            Path(path).write_bytes(networks.FILES["image_classifier_float32_18"])
            results["training"] = legacy_models.train_classifier(C.load_model(path))
            archive.writestr("results.json", json.dumps(results))


if __name__ == "__main__":
    main()
