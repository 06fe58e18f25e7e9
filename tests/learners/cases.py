"""Learner runs that work alike on CNTK 2.7 (Python 3.6) and on this package."""

import numpy as np

import cntk as C

STEPS = 50
rate, per_sample = C.learning_parameter_schedule, C.learning_parameter_schedule_per_sample
span = C.momentum_as_time_constant_schedule

RULES = {
    "sgd": lambda p, lr, **options: C.sgd(p, lr, **options),
    "momentum_sgd": lambda p, lr, **options: C.momentum_sgd(p, lr, 0.9, **options),
    "nesterov": lambda p, lr, **options: C.nesterov(p, lr, span([(2, 30), 60], 50), **options),
    "adagrad": lambda p, lr, **options: C.adagrad(p, lr, **options),
    "adadelta": lambda p, lr, **options: C.adadelta(p, lr, 0.9, 1e-4, **options),
    "fsadagrad": lambda p, lr, **options: C.fsadagrad(p, lr, span(40), **options),
    "adam": lambda p, lr, **options: C.adam(p, lr, 0.9, **options),
    "adamax": lambda p, lr, **options: C.adam(p, lr, 0.8, False, 0.99, epsilon=1e-3, adamax=True, **options),
    "rmsprop": lambda p, lr, **options: C.rmsprop(p, lr, 0.9, 1.2, 0.7, 10, 0.01, **options),
}
PENALTIES = {"l1_regularization_weight": 0.02, "l2_regularization_weight": 0.1}
OPTIONS = {
    "plain": lambda: {"lr": 0.05},
    "mean": lambda: dict(
        PENALTIES,
        lr=rate([0.05, (2, 0.02), 0.01], 8),
        minibatch_size=C.learners.IGNORE,
        gradient_clipping_threshold_per_sample=0.7,
    ),
    "sized": lambda: dict(
        PENALTIES,
        lr=[0.05, 0.02],
        minibatch_size=6,
        epoch_size=100,
        gradient_clipping_threshold_per_sample=1.5,
        gradient_clipping_with_truncation=False,
    ),
}
DENSE = {
    rule + " " + option: lambda p, rule=rule, option=option: RULES[rule](p, **OPTIONS[option]())
    for rule in RULES
    for option in OPTIONS
}
DENSE.update(
    {
        "sgd legacy mean": lambda p: C.sgd(p, per_sample(0.05), use_mean_gradient=True),
        "momentum_sgd full gain": lambda p: C.momentum_sgd(p, per_sample(0.002), C.momentum_schedule(0.8), False),
        "nesterov full gain": lambda p: C.nesterov(p, 0.01, C.momentum_schedule(0.8, minibatch_size=4), False),
        "adagrad raw": lambda p: C.adagrad(p, per_sample(0.05), False),
        "adadelta defaults": lambda p: C.adadelta(p),
        "fsadagrad short memory": lambda p: C.fsadagrad(p, per_sample(0.005), 0.5, False, span(50)),
        "adam per sample": lambda p: C.adam(p, per_sample([0.02, 0.01], 90), span(20), True, span(200)),
        "adam legacy mean": lambda p: C.adam(p, per_sample(0.02), 0.9, False, 0.99, use_mean_gradient=True),
        "rmsprop raw": lambda p: C.rmsprop(p, per_sample(0.01), 0.9, 1.1, 0.8, 2, 0.1, False),
    }
)
CLIPPED = {"gradient_clipping_threshold_per_sample": 0.2, "gradient_clipping_with_truncation": False}
SPARSE = {
    "sparse sgd": lambda p: C.sgd(p, 0.2, l1_regularization_weight=0.01, **CLIPPED),
    "sparse momentum_sgd": lambda p: C.momentum_sgd(p, per_sample([0.05, 0.02], 100), span(20)),
    "sparse adagrad": lambda p: C.adagrad(p, 0.2),
    "sparse adadelta": lambda p: C.adadelta(p, 1.0, 0.9, 1e-4),
}


def run_dense(make_learner, dtype=np.float32):
    """The weights after every tenth update, on minibatches of 1 to 12 samples."""
    random = np.random.RandomState(1)
    parameters = [C.parameter(init=random.randn(*shape).astype(dtype), dtype=dtype) for shape in [(2, 3), (2,)]]
    learner, track = make_learner(parameters), []
    for step in range(1, STEPS + 1):
        count = int(random.randint(1, 13))
        gradients = {p: (count * (p.value - 0.3 + random.randn(*p.shape))).astype(dtype) for p in parameters}
        learner.update(gradients, count, step % 7 == 0)
        if step % 10 == 0:
            track.append(np.concatenate([p.value.ravel() for p in parameters]))
    return np.array(track)


def run_sparse(make_learner):
    """The same for a table that a Trainer looks up with sparse input."""
    random = np.random.RandomState(2)
    words, target = C.input_variable(15, is_sparse=True), C.input_variable(2)
    table = C.parameter(init=random.randn(15, 2).astype(np.float32))
    trainer, track = C.Trainer(None, C.squared_error(C.times(words, table), target), [make_learner([table])]), []
    for step in range(1, STEPS + 1):
        count = int(random.randint(1, 13))
        ids = C.Value.one_hot(random.randint(15, size=count).tolist(), 15)
        trainer.train_minibatch({words: ids, target: random.randn(count, 2).astype(np.float32)})
        if step % 10 == 0:
            track.append(table.value.ravel())
    return np.array(track)


def run(name):
    return run_dense(DENSE[name]) if name in DENSE else run_sparse(SPARSE[name])
