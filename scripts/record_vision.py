"""Records CNTK 2.7's values and gradients for tests/vision. Run it with a Python that has the original."""

import os
import runpy

import numpy as np

directory = os.path.join(os.path.dirname(__file__), "..", "tests", "vision")
cases = runpy.run_path(os.path.join(directory, "cases.py"))
recorded = {name: value for group in cases["GROUPS"] for name, value in cases["run"](group).items()}
np.savez_compressed(os.path.join(directory, "recorded.npz"), **recorded)
