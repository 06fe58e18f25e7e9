"""Assigns the fields of users' data (tuples, dicts, tables, streams) to a model's inputs, labels and weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from cntk_layers.graph.variable import Variable
from cntk_layers.readers import StreamInformation
from cntk_layers.values import Value
from cntk_layers.workflow.columns import (
    Column,
    count_examples,
    get_example_shape,
    measure_rank,
    remove_padding,
    to_column,
)

_INPUT_NAMES = ("input_ids", "features", "x")
_LABEL_NAMES = ("labels", "label", "y")
_WEIGHT_NAME, _MASK_NAME = "sample_weight", "attention_mask"


class Examples(NamedTuple):
    """Columns of equal length: a batch, or a whole data set."""

    #: The inputs, then the labels, then the sample weights if there are any.
    columns: Sequence[Column]
    example_count: int

    @property
    def has_continued_sequences(self) -> bool:
        return any(isinstance(column, Value) and column.continues is not None for column in self.columns)


def is_table(data: object) -> bool:
    """Whether `data` has named columns: a dict, a pandas `DataFrame` or a Hugging Face `Dataset`."""
    return isinstance(data, Mapping) or hasattr(data, "column_names") or hasattr(data, "itertuples")


def is_field_name(key: object) -> TypeGuard[str | StreamInformation]:
    return isinstance(key, (str, StreamInformation))


@dataclasses.dataclass(frozen=True)
class Schema:
    """The fields that a call requires."""

    inputs: Sequence[Variable]
    #: The label inputs of a loss graph, or `[None]` for one field of labels that has no variable yet.
    labels: Sequence[Variable | None] = ()
    #: The user's name for the field of labels.
    label_name: str | None = None
    is_weighted: bool = False
    #: Whether the labels are on the sequence axis of an input.
    has_label_steps: bool = False

    def bind_fields(self, x: Any, y: Any = None, sample_weight: Any = None) -> Examples:
        """Return the columns of `x`, `y` and `sample_weight`. Named fields of `x` may supply the other two."""
        unused = _list_fields(x) if is_table(x) else {}
        mask = to_column(_read_field(x, unused.pop(_MASK_NAME))) if self._has_mask(unused) else None
        if self.is_weighted and (is_field_name(sample_weight) or (sample_weight is None and _WEIGHT_NAME in unused)):
            sample_weight = _pop_field(x, unused, _get_name(sample_weight or _WEIGHT_NAME))
        if y is None and self.label_name:
            y = _pop_field(x, unused, self.label_name)
        if y is not None and not self.labels:
            raise ValueError("labels were given, but the loss graph has no input besides the model's; omit y")
        labels = _pop_named_fields(x, unused, self.labels, _LABEL_NAMES) if y is None else _split_data(y, self.labels)
        inputs = self._find_inputs(x, unused)
        if labels and labels[0] is None and len(labels) == len(unused) == 1:
            labels = [_read_field(x, *unused.values())]
        if any(each is None for each in labels):
            raise ValueError("the data has no labels; pass y, as data or as a field's name, or use (x, y) batches")
        columns = list(map(to_column, [*inputs, *labels, *([] if sample_weight is None else [sample_weight])]))
        counts = list(map(count_examples, columns))
        if len(set(counts)) > 1:
            raise ValueError(f"the inputs, labels and weights must have equally many examples, got {counts}")
        if not counts[0]:
            raise ValueError("the data has no examples")
        return Examples(columns if mask is None else self._apply_mask(columns, mask), counts[0])

    def bind_batch(self, batch: Any) -> Examples:
        """`batch` is `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
        if not self._is_packed(batch):
            return self.bind_fields(batch)
        if not 1 <= len(batch) <= 3:
            raise ValueError(f"a batch is (x, y) or (x, y, sample_weight), got {len(batch)} elements")
        return self.bind_fields(*batch) if self.labels else self.bind_fields(batch[0])

    def _is_packed(self, batch: Any) -> bool:
        if not isinstance(batch, (tuple, list)) or not batch:
            return False
        if self.labels or is_table(batch[0]):
            return True
        if len(self.inputs) > 1:
            return isinstance(batch[0], tuple) or len(batch) != len(self.inputs)
        # A DataLoader yields [x, y], which only its rank distinguishes from a list of two examples.
        return isinstance(batch, tuple) or (hasattr(batch[0], "detach") and self._has_batch_rank(batch[0]))

    def _has_batch_rank(self, data: object) -> bool:
        """Whether `data` has the axes of a batch for the first input. A sparse input is assumed to take ids."""
        variable = self.inputs[0]
        return measure_rank(data) >= len(variable.dynamic_axes) + (0 if variable.is_sparse else len(variable.shape))

    def is_batch_row(self, row: Mapping[str, object]) -> bool:
        """Whether a row of a Hugging Face data set is a batch, as after `dataset.batch(size)`, or one example."""
        fields = [row[name] for name in (self.inputs[0].name, *_INPUT_NAMES) if name in row] or list(row.values())
        return all(measure_rank(field) for field in row.values()) and self._has_batch_rank(fields[0])

    def _has_mask(self, fields: Mapping[object, object]) -> bool:
        return _MASK_NAME in fields and all(variable.name != _MASK_NAME for variable in self.inputs)

    def _apply_mask(self, columns: Sequence[Column], mask: Column) -> list[Column]:
        """Remove the padding from the columns that have an element for each time step."""
        is_per_step = [variable.has_sequence_axis() for variable in self.inputs]
        is_per_step += [self.has_label_steps] * len(self.labels)
        is_per_step += [get_example_shape(weights) != () for weights in columns[len(is_per_step) :]]
        return [remove_padding(x, mask) if flag else x for x, flag in zip(columns, is_per_step, strict=True)]

    def _is_feature_matrix(self, table: Any, names: Sequence[object]) -> bool:
        """Whether these columns of a `DataFrame` are the elements of a single vector input."""
        if not hasattr(table, "itertuples") or [each.shape for each in self.inputs] != [(len(names),)]:
            return False
        return self.inputs[0].name not in names and all(table[name].dtype.kind in "biuf" for name in names)

    def _find_inputs(self, x: Any, unused: dict[object, object]) -> list[Any]:
        if not is_table(x):
            return _split_data(x, self.inputs)
        names = list(_list_fields(x))
        other_names = [name for name in unused if name not in (*_LABEL_NAMES, _WEIGHT_NAME)]
        for feature_names in (list(unused), other_names):
            if self._is_feature_matrix(x, feature_names):
                return [x[[unused.pop(name) for name in feature_names]].to_numpy(self.inputs[0].dtype)]
        inputs = _pop_named_fields(x, unused, self.inputs, _INPUT_NAMES)
        if len(inputs) == len(other_names) == 1 and inputs[0] is None:
            return [_pop_field(x, unused, other_names[0])]
        for variable, data in zip(self.inputs, inputs, strict=True):
            if data is None:
                raise ValueError(f"none of the fields {names} matches {variable}; give the input that field's name")
        return inputs


def _get_name(key: object) -> object:
    return key.name if isinstance(key, StreamInformation) else key


def _list_fields(table: Any) -> dict[object, object]:
    """Return the table's keys by name."""
    return {_get_name(key): key for key in getattr(table, "column_names", table)}


def _read_field(table: Any, key: object) -> Any:
    return table[key][:] if hasattr(table, "column_names") else table[key]


def _pop_field(table: Any, unused: dict[object, object], name: object) -> Any:
    if name not in unused:
        raise ValueError(f"the data has no field {name!r}; it has {list(unused)}")
    return _read_field(table, unused.pop(name))


def _pop_named_fields(
    table: Any, unused: dict[object, object], variables: Sequence[Variable | None], default_names: Sequence[object]
) -> list[Any]:
    """Return the field for each variable, or None. A single variable also matches `default_names`."""
    fields = []
    for variable in variables:
        candidates = [*([variable, variable.name] if variable else []), *(default_names if len(variables) == 1 else ())]
        name = next((each for each in candidates if each in unused), None)
        fields.append(None if name is None else _pop_field(table, unused, name))
    return fields


def _split_data(data: Any, variables: Sequence[Variable | None]) -> list[Any]:
    """Return the data for each variable, from a dict, from a tuple or, for a single variable, from bare data."""
    if isinstance(data, Mapping) or (is_table(data) and len(variables) > 1):
        fields = _list_fields(data)
        return _pop_named_fields(data, fields, variables, list(fields) if len(fields) == 1 else _LABEL_NAMES)
    if len(variables) == 1:
        return [data]
    if not isinstance(data, (tuple, list)) or len(data) != len(variables):
        raise ValueError(f"expected a dict or a tuple with data for each of {list(variables)}")
    return list(data)
