"""Keras's CNTK backend, in a process of its own, set up by the lines in the docs."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import keras
from keras import layers

np.random.seed(0)
NETS = {
    (4,): lambda shape: [layers.Dense(8, activation="relu", input_shape=shape), layers.Dropout(0.1)],
    (4, 4, 1): lambda shape: [layers.Conv2D(4, 3, input_shape=shape), layers.MaxPooling2D(), layers.Flatten()],
    (3, 2): lambda shape: [layers.LSTM(4, input_shape=shape)],
}
for shape, net in NETS.items():
    classes = np.arange(32) % 2
    x = (np.random.randn(*shape, 32) * 0.5 + 2 * classes - 1).T.reshape(32, *shape).astype(np.float32)
    model, replica = (keras.Sequential([*net(shape), layers.Dense(2, activation="softmax")]) for _ in range(2))
    model.compile(keras.optimizers.Adam(0.05), "categorical_crossentropy")
    losses = model.fit(x, np.eye(2, dtype=np.float32)[classes], epochs=15, verbose=0).history["loss"]
    predicted = model.predict(x)
    assert losses[-1] < losses[0] / 2 and (predicted.argmax(1) == classes).mean() > 0.9, (shape, losses)
    model.save_weights(sys.argv[1])
    replica.load_weights(sys.argv[1])
    np.testing.assert_allclose(replica.predict(x), predicted, atol=1e-6)
    model.save(sys.argv[1])
    np.testing.assert_allclose(keras.models.load_model(sys.argv[1]).predict(x), predicted, atol=1e-6)
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs keras==2.3.1")
def test_keras_trains_predicts_and_reloads(tmp_path):
    setup = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "keras.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    command = [sys.executable, "-c", f"import sys\n{setup}{PROGRAM}", tmp_path / "weights.h5"]
    environment = {**os.environ, "KERAS_HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
