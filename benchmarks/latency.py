"""Times what a user waits for besides training steps. Run it twice: the second run has a warm cache."""

import importlib
import time
from collections.abc import Callable
from typing import Any


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main() -> None:
    importlib.import_module("jax")
    print(f"import, after JAX's: {seconds(lambda: importlib.import_module('cntk')):.2f} s")
    import with_cntk

    import cntk as C

    words, tags, tagger = with_cntk.build("tagger", (943, 150, 300, 129))
    trainer = C.Trainer(tagger, C.cross_entropy_with_softmax(tagger, tags), C.sgd(tagger.parameters, 0.001))
    sentences = [list(range(length)) for length in (12, 9, 14, 11, 13, 10)]
    first = seconds(
        lambda: trainer.train_minibatch({words: sentences, tags: sentences}) and trainer.previous_minibatch_loss_average
    )
    print(f"the tagger's first step: {first:.2f} s")

    small = C.layers.Recurrence(C.layers.LSTM(32))(C.layers.Embedding(16)(words))
    for length in (10_000, 100_000):
        long = C.Value.one_hot([[0] * length], 943)
        best = min(seconds(lambda long=long: small.grad({words: long}, small.parameters)) for _ in range(3))
        print(f"gradient of LSTM(32) over {length:,} steps: {best:.2f} s")


if __name__ == "__main__":
    main()
