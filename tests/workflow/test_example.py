import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "fit.md"
DATA, TRAINING, PREDICTION = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S)[:3]


def test_the_example_has_at_most_15_lines():
    assert len([line for line in (TRAINING + PREDICTION).splitlines() if line]) <= 15


@pytest.mark.slow
def test_the_example_predicts_in_a_new_process(tmp_path):
    def run_program(program):
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)

    log = run_program(DATA + TRAINING)
    assert "val_span_f1 1 " in log and "Epoch 50/50" not in log
    assert run_program(PREDICTION) == "[['O', 'O', 'B-city', 'I-city']]\n"
