"""Prints what progress writers say under each option. CNTK 2.7's output is the tests' fixture:

    python scripts/record_progress_logs.py > tests/logging/progress_logs.txt

The tests run this same program on cntk_layers. It keeps to Python 3.6, which CNTK 2.7 needs.
"""

import contextlib
import io
import os
import re
import sys
import tempfile

import numpy as np

import cntk as C

PRINTER_OPTIONS = [
    {},
    dict(freq=2, tag="Training", num_epochs=3, test_freq=2),
    dict(freq=0, test_freq=0, first=3),
    dict(freq=3, first=1, metric_is_pct=False, test_freq=3, gen_heartbeat=True),
    dict(first=2, test_first=1),
    dict(freq=2, log_to_file="log", rank=1, num_epochs=2),
]


class Spy(C.cntk_py.ProgressWriter):
    def __init__(self):
        super().__init__(2, 1, 0, 0, sys.maxsize, 0)
        self.__disown__()

    def say(self, what, *numbers):
        print(what, ["%.4f" % n for n in np.hstack(numbers)], self.total_training_updates(), self.total_test_updates())

    def write(self, key, value):
        self.say(key, value)

    def on_training_update_end(self):
        self.say("end", 0)

    def on_write_training_update(self, *pairs):
        self.say("training update", *pairs)

    def on_write_test_update(self, *pairs):
        self.say("test update", *pairs)

    def on_write_training_summary(self, *sums):
        self.say("training summary", *sums[:-1])

    def on_write_test_summary(self, *sums):
        self.say("test summary", *sums[:-1])


def train(writer, with_metric=True):
    x, weight = C.input_variable(1), C.parameter(1, init=1)
    z = x * weight
    learner = C.sgd([weight], C.learning_parameter_schedule([0.125, 0.0625], epoch_size=6))
    trainer = C.Trainer(z, (z * z, z + 0 if with_metric else None), learner, [writer])
    for _ in range(2):
        for _ in range(5):
            trainer.train_minibatch({x: np.ones((2, 1), np.float32)})
        trainer.summarize_training_progress()
        if with_metric:
            for _ in range(4):
                trainer.test_minibatch({x: np.ones((3, 1), np.float32)})
            trainer.summarize_test_progress()
    trainer.summarize_training_progress()


def report():
    printers = [C.logging.ProgressPrinter(**options) for options in PRINTER_OPTIONS]
    callback = C.logging.TrainingSummaryProgressCallback(10, lambda *sums: print("epoch %d %.4f %.4f %d" % sums))
    # One at a time, since CNTK calls several writers in no fixed order.
    for writer in [Spy(), callback] + printers:
        train(writer)
    for printer in printers:
        printer.log("a message")
        printer.write("key", 1.5)
        printer.end_progress_print("the end")
    with open("logrank1") as file:
        print(file.read())
    for frequency in (2, 0):
        train(C.logging.ProgressPrinter(frequency), with_metric=False)

    for options in PRINTER_OPTIONS[:3]:
        for metric in (None, 0.25):
            printer = C.logging.ProgressPrinter(**options)
            for _ in range(2):
                for index in range(5):
                    printer.update(1.0 + index, 2 + index, metric)
                print(printer.avg_loss_since_last(), printer.avg_loss_since_start(), printer.avg_metric_since_last())
                print(printer.epoch_summary(with_metric=metric is not None))
    printer.on_write_distributed_sync_update((5, 15), (1, 3), None)

    model = C.layers.Dense(2)(C.layers.Dense(4)(C.input_variable(3)))
    C.logging.log_number_of_parameters(model, trace_level=1)
    C.logging.log_number_of_parameters(C.layers.Dense(3))


def transcript():
    """The report, without its timings. It leaves a log file in the current directory."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        report()
    return re.sub(r"\d+\.\d{3}s \( *\d+\.\d samples/s\)", "TIME", output.getvalue())


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    sys.stdout.write(transcript())
