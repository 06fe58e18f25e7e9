"""Times an exported LSTM tagger in ONNX Runtime, beside PyTorch's export of the same model with the same weights.

    python benchmarks/onnx_export.py [--torch-python PYTHON_WITH_PYTORCH] [--threads COUNT]

Both files take int64 token ids. PyTorch's has no lengths input, so every sequence of a batch has the full length.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

VOCABULARY_SIZE, EMBEDDING_SIZE, HIDDEN_SIZE, TAG_COUNT = 30_000, 150, 300, 129
#: (batch size, steps)
BATCH_SHAPES = ((1, 12), (1, 100), (32, 12), (32, 100))
SECONDS_PER_SHAPE = 4
FILE_NAMES = ("cntk_layers.onnx", "pytorch.onnx")


def export_with_cntk(directory: Path) -> None:
    import cntk as C
    from cntk.layers import LSTM, Dense, Embedding, Recurrence, Sequential

    layers = [Embedding(EMBEDDING_SIZE, init=C.normal(1)), Recurrence(LSTM(HIDDEN_SIZE)), Dense(TAG_COUNT, name="out")]
    model = Sequential(layers)(C.sequence.input_variable(VOCABULARY_SIZE, is_sparse=True, name="words"))
    model.save(directory / FILE_NAMES[0], C.ModelFormat.ONNX, token_ids=True)
    np.savez(directory / "weights.npz", **{key: weight.value for key, weight in model.named_weights().items()})


def export_with_torch(directory: Path) -> None:
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = torch.nn.Embedding(VOCABULARY_SIZE, EMBEDDING_SIZE)
            self.lstm = torch.nn.LSTM(EMBEDDING_SIZE, HIDDEN_SIZE, batch_first=True)
            self.out = torch.nn.Linear(HIDDEN_SIZE, TAG_COUNT)

        def forward(self, words: torch.Tensor) -> torch.Tensor:
            return self.out(self.lstm(self.embedding(words))[0])

    def reorder_gates(weight: np.ndarray) -> np.ndarray:
        input_gate, candidate, forget_gate, output_gate = np.split(weight.T, 4)
        return np.concatenate([input_gate, forget_gate, candidate, output_gate])

    weights, model = np.load(directory / "weights.npz"), Tagger().eval()
    state = {
        "embedding.weight": weights["Embedding.E"],
        "lstm.weight_ih_l0": reorder_gates(weights["LSTM.W"]),
        "lstm.weight_hh_l0": reorder_gates(weights["LSTM.H"]),
        "lstm.bias_ih_l0": reorder_gates(weights["LSTM.b"]),
        "lstm.bias_hh_l0": np.zeros(4 * HIDDEN_SIZE),
        "out.weight": weights["out.W"].T,
        "out.bias": weights["out.b"],
    }
    model.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
    options = {"input_names": ["words"], "dynamic_axes": {"words": {0: "batch", 1: "steps"}}, "dynamo": False}
    torch.onnx.export(model, (torch.zeros((1, 5), dtype=torch.int64),), directory / FILE_NAMES[1], **options)


def compare_sessions(sessions: list[onnxruntime.InferenceSession], batch_size: int, step_count: int) -> None:
    words = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(batch_size, step_count))
    feeds = [{"words": words, "words_lengths": np.full(batch_size, step_count)}, {"words": words}]
    runs = list(zip(sessions, feeds, strict=True))
    np.testing.assert_allclose(*(session.run(None, feed)[0] for session, feed in runs), atol=1e-4)
    durations: list[list[float]] = [[], []]
    deadline = time.perf_counter() + SECONDS_PER_SHAPE
    # The two files alternate, so that a change in the machine's load affects both.
    while time.perf_counter() < deadline:
        for (session, feed), samples in zip(runs, durations, strict=True):
            start = time.perf_counter()
            session.run(None, feed)
            samples.append(time.perf_counter() - start)
    ours, pytorch = (1000 * statistics.median(samples) for samples in durations)
    print(f"| {batch_size} | {step_count} | {ours:.2f} | {pytorch:.2f} | {ours / pytorch:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with PyTorch and onnxruntime")
    parser.add_argument("--threads", type=int, default=1, help="ONNX Runtime's intra-op thread count")
    parser.add_argument("--export-with-torch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.export_with_torch:
        export_with_torch(arguments.export_with_torch)
        return
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    # The idle session's threads would otherwise take cores from the running one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as directory:
        export_with_cntk(Path(directory))
        command = [arguments.torch_python, "-W", "ignore", __file__, "--export-with-torch", directory]
        subprocess.run(command, check=True)
        sessions = [onnxruntime.InferenceSession(Path(directory) / name, options) for name in FILE_NAMES]
    print("| Batch size | Steps | cntk_layers (ms) | PyTorch (ms) | Ratio |\n|---|---|---|---|---|")
    for batch_size, step_count in BATCH_SHAPES:
        compare_sessions(sessions, batch_size, step_count)


if __name__ == "__main__":
    main()
