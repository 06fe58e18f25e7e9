"""Builds the graph of a weighted loss and its metrics, on label inputs that match the form of the data."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from cntk_layers import ops
from cntk_layers.compiler.ir.graph import FlatGraph
from cntk_layers.graph.axis import BATCH_AXIS, Axis
from cntk_layers.graph.function import Function, as_composite, combine, flatten_outputs
from cntk_layers.graph.node import deep_nodes, nodes
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import Variable, as_variable, constant, input_variable
from cntk_layers.ops.flow import STOP_GRADIENT
from cntk_layers.ops.logit_losses import BINARY_LOGIT_LOSSES
from cntk_layers.ops.structured.ctc_ids import CTC_LOSS
from cntk_layers.values import Value
from cntk_layers.values.sparse_rows import is_scipy_sparse
from cntk_layers.workflow import metrics
from cntk_layers.workflow.columns import Column, get_example_shape, get_first_element
from cntk_layers.workflow.fields import Examples, Schema
from cntk_layers.workflow.metrics import GraphFunction, Mean, Metric

#: `(output, target) -> Function`, or a graph that already has inputs for its labels.
type LossLike = GraphFunction | Function
type MetricLike = str | Metric | GraphFunction | Function

_TRANSCRIPT_AXIS = Axis("transcript")
_METRIC_TYPES: dict[str, Callable[..., Metric]] = {
    "accuracy": metrics.Accuracy,
    "precision": metrics.Precision,
    "recall": metrics.Recall,
    "f1": metrics.F1Score,
    "perplexity": metrics.Perplexity,
    "edit_distance": metrics.EditDistance,
}


def parse_metrics(arguments: MetricLike | Sequence[MetricLike] | None) -> list[Metric]:
    """Return copies of the metrics, with distinct names."""
    items = arguments if isinstance(arguments, (list, tuple)) else [] if arguments is None else [arguments]
    parsed, names = list(map(_parse_metric, items)), {"loss"}
    for metric in parsed:
        base_name, suffix = metric.name, 0
        while metric.name in names:
            suffix += 1
            metric.name = f"{base_name}_{suffix}"
        names.add(metric.name)
    return parsed


def _parse_metric(argument: Any) -> Metric:
    if isinstance(argument, Metric):
        return copy.copy(argument)
    if callable(argument) and not isinstance(argument, type):
        return Mean(argument)
    if isinstance(argument, str) and (match := re.fullmatch(r"top_(\d+)_accuracy", argument)):
        return metrics.TopKAccuracy(int(match[1]))
    if not isinstance(argument, str) or argument not in _METRIC_TYPES:
        names = ", ".join([*_METRIC_TYPES, "top_<k>_accuracy"])
        raise ValueError(
            f"a metric is a function, an object such as C.metrics.SpanF1(tags), or one of {names}; got {argument!r}"
        )
    return _METRIC_TYPES[argument]()


def list_model_inputs(model: Function) -> tuple[Variable, ...]:
    inputs = as_composite(model).arguments if model.is_primitive else model.arguments
    if not inputs or any(each.is_placeholder or not each.has_batch_axis() for each in inputs):
        raise ValueError(
            f"the model needs inputs with a batch axis, but has {list(inputs)}; apply it to one, as in "
            "model(C.input_variable(784)) or model(C.sequence.input_variable(word_count, is_sparse=True))"
        )
    return inputs


def _is_bound(function: object) -> TypeGuard[Function]:
    return isinstance(function, Function) and not function.placeholders


@dataclasses.dataclass(frozen=True)
class Criterion:
    """The user's description of a loss and its metrics."""

    model: Function
    loss: LossLike | None
    metrics: Sequence[Metric]
    label_smoothing: float = 0.0
    class_weight: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        if not (self.loss is None or callable(self.loss)):
            raise TypeError(f"loss is a function such as C.cross_entropy_with_softmax, or a graph; got {self.loss!r}")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing is from 0 to 1, got {self.label_smoothing}")
        if self.label_smoothing and _is_bound(self.loss):
            raise ValueError("label_smoothing needs the loss as a function of (output, target), not as a graph")

    @functools.cached_property
    def target_axes(self) -> tuple[Axis, ...]:
        """The dynamic axes of the labels of a loss function. They are the output's, unless CTC aligns the two."""
        output = self.model.outputs[0]
        if output.has_sequence_axis() and self._uses_ctc(output):
            return (*output.dynamic_axes[:-1], _TRANSCRIPT_AXIS)
        return output.dynamic_axes

    def _uses_ctc(self, output: Variable) -> bool:
        if self.loss is None:
            return all(isinstance(each, metrics.EditDistance) and each.blank is not None for each in self.metrics)
        target = input_variable(output.shape, output.dtype, dynamic_axes=output.dynamic_axes)
        graph = self.loss(output, target)
        # A loss that returns no graph is reported when it is built.
        return isinstance(graph, Function) and any(node.op is CTC_LOSS for node in deep_nodes(graph._root))

    def create_schema(self) -> Schema:
        inputs = list_model_inputs(self.model)
        labels: Sequence[Variable | None]
        labels = [v for v in combine(self.loss).arguments if v not in inputs] if _is_bound(self.loss) else [None]
        label_axes = {(each.dynamic_axes if each else self.target_axes)[:2] for each in labels}
        has_label_steps = any(each.has_sequence_axis() and each.dynamic_axes[:2] in label_axes for each in inputs)
        return Schema(inputs, labels, is_weighted=True, has_label_steps=has_label_steps)


class Objective:
    """A `Criterion` as a graph. `examples` shows whether labels are ids or vectors, and what is weighted."""

    def __init__(self, criterion: Criterion, examples: Examples) -> None:
        self._criterion, self.metrics, schema = criterion, criterion.metrics, criterion.create_schema()
        self._label_index = len(schema.inputs)
        label_columns = examples.columns[self._label_index :]
        self._labels = [each or self._create_target(label_columns[0]) for each in schema.labels]
        self._has_class_ids = len(self._labels) == 1 and _are_class_ids(self._labels[0], label_columns[0])
        #: One for each column.
        self._variables = [*schema.inputs, *self._labels]
        loss = None if criterion.loss is None else self._build_loss(criterion.loss)
        self._has_binary_logits = loss is not None and _is_loss_of_binary_logits(loss, criterion.model)
        if loss and criterion.class_weight is not None:
            loss = _apply_weights(loss, _build_class_weights(self._get_target(), criterion.class_weight))
        if len(label_columns) > len(self._labels):
            if loss is None:
                raise ValueError("sample_weight applies to the loss, but there is none; pass loss")
            self._variables.append(_create_weight_input(loss, label_columns[-1]))
            loss = _apply_weights(loss, self._variables[-1])
        self.loss = loss
        #: The variables that each metric reads.
        self.metric_outputs = list(map(self._build_metric, self.metrics))

    def _get_output(self) -> Variable:
        outputs = self._criterion.model.outputs
        if len(outputs) != 1:
            raise ValueError(f"the model has {len(outputs)} outputs; pass the loss and the metrics as graphs")
        return outputs[0]

    def _get_target(self) -> Variable:
        if len(self._labels) != 1:
            raise ValueError(f"class_weight and named metrics need 1 label input; the loss has {len(self._labels)}")
        return self._labels[0]

    def _create_target(self, labels: Column) -> Variable:
        output = self._get_output()
        is_sparse = labels.is_sparse if isinstance(labels, Value) else is_scipy_sparse(get_first_element(labels))
        is_sparse = is_sparse or _are_class_ids(output, labels)
        return input_variable(output.shape, output.dtype, False, is_sparse, self._criterion.target_axes, "labels")

    def _build_loss(self, loss: LossLike) -> Variable:
        if _is_bound(loss):
            return as_variable(loss)
        output, target, smoothing = self._get_output(), self._get_target(), self._criterion.label_smoothing
        if smoothing:
            is_binary = loss is ops.binary_cross_entropy or output.shape[-1:] in ((), (1,))
            is_binary = is_binary or _is_loss_of_binary_logits(loss(output, target), self._criterion.model)
            target = as_variable(target * (1 - smoothing) + smoothing / (2 if is_binary else output.shape[-1]))
        result = loss(output, target)
        if not isinstance(result, Operand):
            raise TypeError(f"loss(output, target) must return a graph, got {result!r}")
        return as_variable(result)

    def _build_metric(self, metric: Metric) -> list[Variable]:
        if isinstance(metric, Mean) and _is_bound(metric.function):
            return [as_variable(metric.function)]
        output = self._get_output()
        if metric._thresholds_output and self._has_binary_logits and output.shape[-1:] in ((), (1,)):
            output = as_variable(ops.sigmoid(output))
        return flatten_outputs(list(metric.build_outputs(output, self._get_target())))

    def create_feeds(self, examples: Examples) -> dict[Variable, Column]:
        if len(examples.columns) != len(self._variables):
            raise ValueError("either all batches have sample weights, or none has")
        feeds = dict(zip(self._variables, examples.columns, strict=True))
        if self._has_class_ids:
            feeds[self._labels[0]] = _encode_class_ids(self._labels[0], examples.columns[self._label_index])
        return feeds


def _is_loss_of_binary_logits(loss: object, model: Function) -> bool:
    """Whether `loss` reads each element of the model's output as the logit of class 1."""
    loss_nodes = nodes(combine([loss])._root) if isinstance(loss, Operand) else ()
    return any(node.op_name in BINARY_LOGIT_LOSSES and model.outputs[0] in node.inputs for node in loss_nodes)


def require_gradient(loss: Variable) -> None:
    """Raise if every path from the parameters to `loss` passes an op without a gradient."""
    graph = FlatGraph([loss])
    stack, visited = graph.outputs, set()
    while stack:
        variable = stack.pop()
        if variable.is_parameter:
            return
        producer = graph.producer.get(variable)
        if variable not in visited and producer and producer.op.differentiable and producer.op is not STOP_GRADIENT:
            visited.add(variable)
            stack += producer.reads
    raise ValueError("the loss has no gradient for any parameter; a model that ends with a CRF needs C.layers.crf_loss")


def _are_class_ids(target: Variable, labels: Column) -> bool:
    """Whether each label is a single number, although `target` is a vector."""
    if len(target.shape) != 1 or target.shape[0] <= 1:
        return False
    if isinstance(labels, Value):
        return labels.rows.shape[1:] in ((), (1,))
    return get_example_shape(labels)[len(target.dynamic_axes) - 1 :] in ((), (1,))


def _encode_class_ids(target: Variable, labels: Column) -> Value:
    try:
        if isinstance(labels, Value):
            return labels.replace_rows(Value.one_hot(labels.dense_rows().ravel(), target.shape).rows)
        if target._type.is_nested:
            ids = input_variable(1, np.float64, dynamic_axes=target.dynamic_axes, name=target.name)
            return _encode_class_ids(target, Value.create(ids, labels))
        is_boolean = isinstance(labels, list) and isinstance(labels[0], bool)
        return Value.one_hot(np.array(labels, int) if is_boolean else labels, target.shape, target.dtype)
    except ValueError as error:
        raise ValueError(f"invalid labels for {target.shape[0]} classes: {error}") from None


def _build_class_weights(target: Variable, class_weight: Mapping[int, float]) -> Function:
    if not isinstance(class_weight, Mapping):
        raise TypeError(f"class_weight is a dict from class ids to weights, got {class_weight!r}")
    size = math.prod(target.shape[-1:])
    weights = np.ones(max(size, 2), target.dtype)
    for class_id, weight in class_weight.items():
        if class_id not in range(len(weights)):
            raise ValueError(f"class_weight has the key {class_id!r}, but the class ids are 0 to {len(weights) - 1}")
        weights[int(class_id)] = weight
    if size == 1:
        return float(weights[0]) + float(weights[1] - weights[0]) * target
    return ops.times(target, constant(weights[:, None]))


def _create_weight_input(loss: Variable, weights: Column) -> Variable:
    """Return an input with a weight for each time step, if `weights` has sequences, or else for each example."""
    if isinstance(weights, Value):
        is_per_step = weights.lengths is not None and bool((weights.lengths != 1).any())
        sequence_axis_count = len(weights.outer_lengths) + 1 if weights.outer_lengths else int(is_per_step)
    else:
        sequence_axis_count = len(get_example_shape(weights))
    axes = loss.dynamic_axes[: 1 + sequence_axis_count] or (BATCH_AXIS,)
    return input_variable(1, loss.dtype, dynamic_axes=axes, name="sample_weight")


def _apply_weights(loss: Variable, weights: Function | Variable) -> Variable:
    if not loss.dynamic_axes:
        raise ValueError("class and sample weights need a loss for each sample, but this loss is one for the batch")
    if len(as_variable(weights).dynamic_axes) > len(loss.dynamic_axes):
        raise ValueError("class_weight needs a loss for each step, but this loss is one for each sequence")
    if loss.has_sequence_axis() and len(as_variable(weights).dynamic_axes) < len(loss.dynamic_axes):
        weights = ops.sequence.broadcast_as(weights, loss)
    return as_variable(loss * weights)
