"""Records the weights that CNTK 2.7's learners reach in tests/learners/cases.py. Run it with CNTK 2.7's Python."""

import sys
from pathlib import Path

import numpy as np

directory = Path(__file__).resolve().parents[1] / "tests" / "learners"
sys.path.insert(0, str(directory))
cases = __import__("cases")
names = [*cases.DENSE, *cases.SPARSE]
np.savez_compressed(str(directory / "recorded.npz"), **{name: cases.run(name) for name in names})
