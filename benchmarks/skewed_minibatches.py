"""Times a training step whose minibatch has one very wide item, beside the same minibatch without it."""

import statistics
import time

import numpy as np
import scipy.sparse
import with_cntk

import cntk as C


def measure_step_milliseconds(trainer: C.Trainer, feeds: dict) -> float:
    durations = []
    for _ in range(7):
        start = time.perf_counter()
        trainer.train_minibatch(feeds)
        assert np.isfinite(trainer.previous_minibatch_loss_average)
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def main() -> None:
    source, target, logits = with_cntk.build("seq2seq", (70, 64, 128, 70))
    trainer = C.Trainer(logits, C.cross_entropy_with_softmax(logits, target), C.sgd(logits.parameters, 1e-3))
    for length in (10, 3000):
        feeds = {source: [[1] * length] + [[2] * 10] * 199, target: [[3] * 10] * 200}
        print(f"attention, longest source {length}: {measure_step_milliseconds(trainer, feeds):.1f} ms")

    x = C.input_variable(100_000, is_sparse=True)
    output = C.layers.Dense(16)(x * 0.5)
    trainer = C.Trainer(output, C.reduce_mean(output * output), C.sgd(output.parameters, 1e-3))
    for count in (5, 5000):
        counts = [count] + [5] * 499
        indices = np.concatenate(list(map(np.arange, counts)))
        rows = scipy.sparse.csr_matrix((np.ones(len(indices)), indices, np.cumsum([0, *counts])), (500, 100_000))
        print(f"sparse input, fullest row {count}: {measure_step_milliseconds(trainer, {x: rows}):.1f} ms")


if __name__ == "__main__":
    main()
