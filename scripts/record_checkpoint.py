"""Saves a checkpoint fixture, and the weights three steps later: `record_checkpoint.py NAME`.

Run it with CNTK 2.7's Python, and with ours whenever what a checkpoint holds changes. Keep the older fixtures.
"""

import runpy
import sys
from pathlib import Path

import numpy as np

directory = Path(__file__).resolve().parents[1] / "tests" / "train"
case = runpy.run_path(str(directory / "checkpoint_case.py"))
path, trainer = str(directory / "fixtures" / sys.argv[1]), case["make_trainer"]()
case["train"](trainer, range(3))
trainer.save_checkpoint(path + ".model", {"epoch": 7, "notes": {"rates": [0.5, "fast"]}})
np.save(path + ".npy", case["train"](trainer, range(3, 6)))
