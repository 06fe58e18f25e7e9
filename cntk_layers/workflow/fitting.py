"""`Function.fit` and `Function.evaluate`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from cntk_layers.graph.function import Function, combine
from cntk_layers.graph.seeds import choose_seed
from cntk_layers.logging import ProgressWriter
from cntk_layers.readers.base import check_integer
from cntk_layers.train.distributed.workers import CollectiveTag, get_job_group, get_local_group
from cntk_layers.train.evaluator import to_list
from cntk_layers.train.trainer import LearnersLike
from cntk_layers.workflow.batch_stream import BatchStream
from cntk_layers.workflow.batching import DEFAULT_LIMIT, Batching, choose_inference_limit
from cntk_layers.workflow.callbacks import Callback
from cntk_layers.workflow.datasets import Dataset, MemoryDataset
from cntk_layers.workflow.dispatch import Data, open_dataset
from cntk_layers.workflow.fields import is_field_name
from cntk_layers.workflow.history import FitHistory
from cntk_layers.workflow.loop import EpochPlan, FitLoop
from cntk_layers.workflow.methods import fallback_method
from cntk_layers.workflow.objective import Criterion, LossLike, MetricLike, Objective, parse_metrics, require_gradient
from cntk_layers.workflow.optimizers import create_learners
from cntk_layers.workflow.progress import Verbosity, create_progress_bars
from cntk_layers.workflow.scoring import Scorer, Scores
from cntk_layers.workflow.stepping import ScoringTrainer

#: The key, in a model's cache, of the criterion of its last `fit`.
_CRITERION_KEY = "fit criterion"


@fallback_method
def fit(
    self: Function,
    x: Data,
    y: Data = None,
    *,
    loss: LossLike,
    optimizer: LearnersLike,
    metrics: MetricLike | Sequence[MetricLike] | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    epochs: int = 1,
    verbose: Verbosity = "auto",
    callbacks: Sequence[Callback | ProgressWriter] | None = None,
    validation_split: float = 0.0,
    validation_data: Data = None,
    shuffle: bool | None = None,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Data = None,
    label_smoothing: float = 0.0,
    gradient_accumulation_steps: int = 1,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int = 1,
    seed: int | None = None,
) -> FitHistory:
    """Train this model. In a job of several workers, each passes the same data and trains on a shard of each batch.

    Args:
        x: The inputs: an array, a list of sequences, a pandas or Hugging Face table, or a dict or tuple for several
            inputs. Or data with its labels: a minibatch source, an iterable of batches, or a function that returns one.
        y: The labels, as class ids or in the shape of the output; or the name of their column or stream in `x`.
        loss: `(output, target) -> Function`, such as `C.cross_entropy_with_softmax`; or a graph, whose inputs other
            than the model's take `y`.
        optimizer: An optax optimizer, which gets the parameters as a dict by path; or one or more learners.
        metrics: Names such as "accuracy", objects from `C.metrics`, or functions like `loss`.
        batch_size: The number of examples (sequences) in a batch. The default is 32.
        batch_tokens: Instead of `batch_size`, the largest number of time steps in a batch.
        epochs: The index of the epoch before which training ends.
        verbose: 0 is silent, 2 prints a line for each epoch, and 1 adds a progress bar. "auto" shows the bar in
            terminals and notebooks.
        callbacks: Objects from `C.callbacks`, and progress writers.
        validation_split: The fraction of the examples, taken from the end, to validate on instead of training.
        validation_data: `(x, y)`, `(x, y, sample_weight)`, or data with its labels.
        shuffle: Whether to reorder data in memory for each epoch, which is the default. Other data sets its own order.
        class_weight: A factor on the training loss for each class id. Missing classes have 1.
        sample_weight: A factor on the loss for each example or each time step; or the name of such a field in `x`.
        label_smoothing: The fraction of each label that is spread evenly over all classes.
        gradient_accumulation_steps: The number of batches that make one update, as if they were one batch.
        initial_epoch: The index of the first epoch.
        steps_per_epoch: The number of batches in an epoch. The default is one sweep over the data.
        validation_steps: The largest number of batches in a validation.
        validation_batch_size: The number of examples in a validation batch. The default is as for training.
        validation_freq: The number of epochs between validations.
        seed: The seed of the shuffling. The default follows `C.set_fixed_random_seed`.

    Returns:
        The loss and the metrics of each epoch.

    Example:
        >>> import optax
        >>> model = C.layers.Dense(2)(C.input_variable(1))
        >>> x, y = np.float32([[-1], [1]]), [0, 1]
        >>> history = model.fit(x, y, loss=C.cross_entropy_with_softmax, optimizer=optax.sgd(1.0),
        ...                     metrics=["accuracy"], epochs=10, verbose=0)
        >>> history["accuracy"][-1], model.evaluate(x, y)["accuracy"], model.predict(x).argmax(-1)
        (1.0, 1.0, array([0, 1]))
    """
    if loss is None:
        raise TypeError("fit needs a loss, such as C.cross_entropy_with_softmax")
    criterion = Criterion(self, loss, parse_metrics(metrics), label_smoothing, class_weight)
    validation_criterion = dataclasses.replace(criterion, class_weight=None)
    schema, plan = (
        criterion.create_schema(),
        EpochPlan(
            range(check_integer("initial_epoch", initial_epoch, 0), check_integer("epochs", epochs, 0)),
            _check_step_count("steps_per_epoch", steps_per_epoch),
            check_integer("validation_freq", validation_freq, 1),
            prints_scores=verbose != 0 and not get_job_group().rank,
        ),
    )
    batching = Batching(batch_size, batch_tokens, DEFAULT_LIMIT, shuffle, _agree_on_seed(seed))
    dataset = open_dataset(schema, x, y, sample_weight, batching)
    if not dataset.is_reiterable and len(plan.epochs) > 1 and not steps_per_epoch:
        raise ValueError("an iterator lasts one epoch; pass a function that returns one, or pass steps_per_epoch")

    validation_batching, validation_set = Batching(validation_batch_size, None, batching.limit), None
    if validation_data is not None:
        if validation_split:
            raise ValueError("give validation_data or validation_split, not both")
        if isinstance(validation_data, list) and validation_data and hasattr(validation_data[0], "shape"):
            validation_data = tuple(validation_data)
        label_name = y if is_field_name(y) and not isinstance(validation_data, tuple) else None
        validation_set = open_dataset(schema, validation_data, label_name, None, validation_batching)
        if not validation_set.is_reiterable and len(plan.epochs) > 1 and not validation_steps:
            raise ValueError("validation_data is an iterator, which lasts one epoch; pass a function that returns one")
    elif validation_split:
        if not isinstance(dataset, MemoryDataset):
            raise ValueError("validation_split needs data in memory; pass validation_data")
        dataset, validation_set = dataset.split_validation(validation_split, validation_batching)
    elif validation_steps or validation_batch_size or validation_freq != 1:
        raise ValueError("validation_steps, _batch_size and _freq need validation_data or validation_split")
    validation_steps = _check_step_count("validation_steps", validation_steps)
    validator = _create_scorer(validation_criterion, validation_set, validation_steps) if validation_set else None

    objective = Objective(criterion, dataset.peek_examples())
    accumulation_steps = check_integer("gradient_accumulation_steps", gradient_accumulation_steps, 1)
    assert objective.loss is not None
    learners = create_learners(optimizer, combine(self, objective.loss), accumulation_steps)
    require_gradient(objective.loss)
    hooks, writers = _parse_callbacks(callbacks)
    batch_count = steps_per_epoch or dataset.batch_count
    writers += create_progress_bars(verbose, writers, batch_count and batch_count * len(plan.epochs), criterion.metrics)
    stepper = ScoringTrainer(self, objective, learners, writers)
    self._cache[_CRITERION_KEY] = validation_criterion
    stream = BatchStream(dataset, initial_epoch if dataset.is_reiterable else 0)
    return FitLoop(self, stepper, stream, validator, hooks, writers, plan).run()


@fallback_method
def evaluate(
    self: Function,
    x: Data,
    y: Data = None,
    *,
    loss: LossLike | None = None,
    metrics: MetricLike | Sequence[MetricLike] | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    sample_weight: Data = None,
    steps: int | None = None,
    verbose: Verbosity = 0,
) -> Scores:
    """Score this model in inference mode, on this worker alone.

    Args:
        x: The inputs, or data with its labels, as for `fit`. A minibatch source is read for one sweep, and rewound.
        y: The labels, or the name of their field, as for `fit`.
        loss: As for `fit`. The default is the loss, with its label smoothing, of this object's last `fit`.
        metrics: As for `fit`. The default is the metrics of this object's last `fit`.
        batch_size: The number of examples (sequences) in a batch.
        batch_tokens: Instead, the largest number of time steps in a batch. The default is 4,096, or fewer large ones.
        sample_weight: A factor on the loss for each example or each time step. Metrics are not weighted.
        steps: The largest number of batches to read.
        verbose: 0 is silent, 1 shows a progress bar, and 2 prints a line at the end.

    Returns:
        The mean loss, as "loss", and each metric by its name.
    """
    criterion = self._cache.get(_CRITERION_KEY) or Criterion(self, None, [])
    if loss is not None:
        criterion = Criterion(self, loss, criterion.metrics)
    if metrics is not None:
        criterion = dataclasses.replace(criterion, metrics=parse_metrics(metrics))
    if criterion.loss is None and not criterion.metrics:
        raise ValueError("this model has no earlier fit to take the loss from; pass loss or metrics")
    schema = criterion.create_schema()
    batching = Batching(batch_size, batch_tokens, choose_inference_limit([*schema.inputs, *self.outputs]))
    dataset = open_dataset(schema, x, y, sample_weight, batching)
    scorer = _create_scorer(criterion, dataset, _check_step_count("steps", steps))
    return scorer.compute_scores(get_local_group(), verbose)


def _check_step_count(name: str, count: int | None) -> int | None:
    return None if count is None else check_integer(name, count, 1)


def _create_scorer(criterion: Criterion, dataset: Dataset, step_count: int | None) -> Scorer:
    return Scorer(Objective(criterion, dataset.peek_examples()), dataset, step_count)


def _agree_on_seed(seed: int | None) -> int:
    """Return worker 0's seed, since the workers must cut the same batches."""
    own_seed = choose_seed(None if seed is None else check_integer("seed", seed, 0)) % 2**32
    return int(get_job_group().rendezvous(CollectiveTag.barrier, [own_seed])[0, 0])


def _parse_callbacks(
    argument: Sequence[Callback | ProgressWriter] | None,
) -> tuple[list[Callback], list[ProgressWriter]]:
    items: list[object] = to_list(argument)
    for item in items:
        if not isinstance(item, (Callback, ProgressWriter)):
            raise TypeError(f"callbacks holds instances of C.callbacks.Callback and progress writers, got {item!r}")
    return [x for x in items if isinstance(x, Callback)], [x for x in items if isinstance(x, ProgressWriter)]
