import zipfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def saved_by_cntk():
    """What scripts/compare_model_files.py recorded from CNTK 2.7, by file name."""
    with zipfile.ZipFile(Path(__file__).with_name("saved_by_cntk.zip")) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
