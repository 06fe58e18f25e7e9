"""Loads and restores damaged model files, and reports any outcome but success or a `FileFormatError`.

python scripts/fuzz_model_files.py {v1,v2} [CPU_SECONDS] [SEED]
"""

import collections
import random
import resource
import signal
import sys
import time
import traceback
import zipfile
from pathlib import Path
from typing import Any

import cntk as C
from cntk_layers.formats.errors import FileFormatError

TESTS = Path(__file__).resolve().parent.parent / "tests" / "formats"
CPU_TIMEOUT_SECONDS = 5


class Hang(BaseException):
    pass


def _interrupt(*_: Any) -> None:
    raise Hang


def main(file_version: str, seconds: float = 600, seed: int = 0) -> bool:
    sys.path.insert(0, str(TESTS.parent.parent))
    from tests.formats import catalogue  # noqa: F401 (it defines a user function that some files use)
    from tests.formats.mutations import damage_bytes, damage_structure, damage_v1_fields
    from tests.formats.v1 import networks

    suffix, damage_fields, files = {
        "v1": (".dnn", damage_v1_fields, list(networks.FILES.values())),
        "v2": (".model", damage_structure, []),
    }[file_version]
    for path in sorted(TESTS.rglob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            files += [archive.read(name) for name in archive.namelist() if name.endswith(suffix)]
    models = [C.load_model(data) for data in files]
    signal.signal(signal.SIGPROF, _interrupt)
    rng, outcomes, start = random.Random(seed), collections.Counter[str](), time.process_time()
    while time.process_time() - start < seconds:
        index = rng.randrange(len(files))
        data = rng.choice([damage_bytes, damage_fields, damage_fields])(files[index], rng)
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
        try:
            C.load_model(data) if rng.random() < 0.85 else models[index].restore(data)
            outcomes["accepted"] += 1
        except FileFormatError:
            outcomes["refused"] += 1
        except (Exception, Hang):
            outcomes["faults"] += 1
            traceback.print_exc(-3)
        signal.setitimer(signal.ITIMER_PROF, 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{dict(outcomes)} in {time.process_time() - start:.0f} CPU-seconds; peak memory {peak} MB")
    return bool(outcomes["faults"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
