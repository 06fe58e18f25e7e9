import json
import zipfile
from pathlib import Path

import pytest

from tests.formats.v1 import networks


@pytest.fixture(scope="session")
def recorded_archive():
    with zipfile.ZipFile(Path(__file__).with_name("recorded.zip")) as archive:
        yield archive


@pytest.fixture(scope="session")
def v1_files(recorded_archive):
    """The bytes of each version 1 file, by name."""
    saved_names = [name for name in recorded_archive.namelist() if name.endswith(".dnn")]
    return networks.FILES | {name.removesuffix(".dnn"): recorded_archive.read(name) for name in saved_names}


@pytest.fixture(scope="session")
def recorded_results(recorded_archive):
    """What scripts/record_v1_models.py recorded from CNTK 2.7, by the name of the file."""
    return json.loads(recorded_archive.read("results.json"))
