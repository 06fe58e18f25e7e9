"""Times `fit` beside a hand-written Trainer loop, and `predict` beside batched PyTorch, with its memory.

    python benchmarks/fit_and_predict.py [--sentences 1000000] [--torch-python PATH]

Each prediction runs in a process of its own, so that the peak memory is its own. The toolkits take three turns.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

WORD_COUNT, TAG_COUNT, EMBEDDING_SIZE, HIDDEN_SIZE = 1000, 8, 32, 64
BATCH_SIZE, TORCH_BATCH_SIZE, ROUND_COUNT = 32, 512, 15


def create_sentences(count):
    rng = np.random.default_rng(0)
    return [rng.integers(WORD_COUNT, size=length).tolist() for length in rng.integers(3, 13, count)]


def create_tagger(hidden_size):
    import cntk as C

    recurrence = C.layers.Recurrence(C.layers.LSTM(hidden_size))
    layers = C.layers.Sequential([C.layers.Embedding(EMBEDDING_SIZE), recurrence, C.layers.Dense(TAG_COUNT)])
    return layers(C.sequence.input_variable(WORD_COUNT, is_sparse=True))


def compare_training(title, model, x, y):
    """An epoch of the hand-written loop runs after each epoch of `fit`, so that both see the same machine load."""
    import optax

    import cntk as C

    labels = C.input_variable(TAG_COUNT, is_sparse=True, dynamic_axes=model.dynamic_axes)
    criterion = C.cross_entropy_with_softmax(model, labels), C.classification_error(model, labels)
    trainer, rng = C.Trainer(model, criterion, optax.adam(1e-3)), np.random.default_rng(0)
    columns, fit_seconds, loop_seconds = {model.arguments[0]: x, labels: y}, [], []

    def run_loop():
        for indices in rng.permutation(len(x)).reshape(-1, BATCH_SIZE):
            trainer.train_minibatch(
                {
                    key: [data[i] for i in indices] if isinstance(data, list) else data[indices]
                    for key, data in columns.items()
                }
            )
        return trainer.previous_minibatch_loss_average

    class Timer(C.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.start_time = time.perf_counter()

        def on_epoch_end(self, epoch, logs):
            end_time = time.perf_counter()
            run_loop()
            fit_seconds.append(end_time - self.start_time)
            loop_seconds.append(time.perf_counter() - end_time)

    options = {"metrics": ["accuracy"], "batch_size": BATCH_SIZE, "epochs": ROUND_COUNT, "verbose": 0}
    model.fit(x, y, loss=C.cross_entropy_with_softmax, optimizer=optax.adam(1e-3), callbacks=[Timer()], **options)
    fit_time, loop_time = (
        1e6 * statistics.median(each[1:]) * BATCH_SIZE / len(x) for each in (fit_seconds, loop_seconds)
    )
    print(
        f"{title}: fit {fit_time:,.0f} us a step, loop {loop_time:,.0f} us, ratio {fit_time / loop_time:.3f}",
        flush=True,
    )


def run_training():
    import cntk as C

    points = np.random.default_rng(0).normal(size=(1000 * BATCH_SIZE, 20)).astype(np.float32)
    classifier = (C.layers.Dense(32, C.relu) >> C.layers.Dense(TAG_COUNT))(C.input_variable(20))
    compare_training("small classifier", classifier, points, points[:, :TAG_COUNT].argmax(-1))
    for title, hidden_size, batch_count in [("small tagger", HIDDEN_SIZE, 200), ("large tagger", 512, 20)]:
        sentences = create_sentences(batch_count * BATCH_SIZE)
        compare_training(title, create_tagger(hidden_size), sentences, [[w % TAG_COUNT for w in s] for s in sentences])


def create_torch_predictor():
    import torch

    embedding, lstm = torch.nn.Embedding(WORD_COUNT, EMBEDDING_SIZE), torch.nn.LSTM(EMBEDDING_SIZE, HIDDEN_SIZE)
    dense = torch.nn.Linear(HIDDEN_SIZE, TAG_COUNT)

    @torch.inference_mode()
    def predict(sentences):
        results = []
        for start in range(0, len(sentences), TORCH_BATCH_SIZE):
            batch = sentences[start : start + TORCH_BATCH_SIZE]
            width = max(map(len, batch))
            ids = torch.from_numpy(np.array([sentence + [0] * (width - len(sentence)) for sentence in batch]).T)
            scores = dense(lstm(embedding(ids))[0]).numpy()
            results += [scores[: len(sentence), index] for index, sentence in enumerate(batch)]
        return results

    return predict


def read_peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run_prediction(toolkit, sentence_count):
    predict = create_torch_predictor() if toolkit == "torch" else create_tagger(HIDDEN_SIZE).predict
    sentences = create_sentences(sentence_count)
    predict(sentences[:10_000])
    initial_peak, start_time = read_peak_mebibytes(), time.perf_counter()
    results = predict(sentences)
    seconds, growth = time.perf_counter() - start_time, read_peak_mebibytes() - initial_peak
    result_size = (sys.getsizeof(results) + sum(each.nbytes + sys.getsizeof(each) for each in results)) / 2**20
    memory = f"peak memory +{growth:.0f} MiB, result {result_size:.0f} MiB"
    print(f"{toolkit}: {len(results):,} sentences in {seconds:.2f} s; {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sentences", type=int, default=1_000_000, help="how many sentences to predict")
    parser.add_argument("--torch-python", help="a Python interpreter that has PyTorch")
    parser.add_argument("--predict-with", choices=["cntk", "torch"], help="run only this prediction")
    options = parser.parse_args()
    if options.predict_with:
        run_prediction(options.predict_with, options.sentences)
        return
    for toolkit, python in [("cntk", sys.executable), ("torch", options.torch_python)] * 3:
        if python:
            subprocess.run(
                [python, __file__, "--predict-with", toolkit, f"--sentences={options.sentences}"], check=True
            )
    run_training()


if __name__ == "__main__":
    main()
