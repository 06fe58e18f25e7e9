"""Copies a stored model's values into a graph of the same structure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from cntk_layers.formats.primitives import REVERSED_OPERANDS
from cntk_layers.formats.records import Leaf, Record, StoredModel
from cntk_layers.formats.writing import ModelEncoder
from cntk_layers.graph.function import Function
from cntk_layers.graph.types import format_shape
from cntk_layers.graph.variable import StoredVariable

# Ops whose count in a layer is the same in CNTK's implementation and in ours.
_INVARIANT_OPS = ("Tanh", "ReLU", "StableSigmoid", "BatchNormalization")


class _Traversal:
    """A stored model's functions and stored variables in the order of `Function.parameters`."""

    def __init__(self, model: StoredModel) -> None:
        self.records: list[Record] = []
        self.stored_variables: list[Leaf] = []
        #: Stored variables that are used outside block bodies.
        self.exposed: set[Leaf] = set()
        #: For each stored variable, the names of the layers around its first use.
        self.layer_names: dict[Leaf, list[str]] = {}
        seen: set[Leaf | Record] = set()
        stack: list[tuple[Leaf | Record, bool]] = [(model.root, True)]
        while stack:
            item, is_outside = stack.pop()
            if isinstance(item, Leaf) and is_outside:
                self.exposed.add(item)
            if item in seen:
                continue
            seen.add(item)
            if isinstance(item, Leaf):
                if item.kind in ("Parameter", "Constant"):
                    self.stored_variables.append(item)
                continue
            self.records.append(item)
            if item.op == "Block":
                stack.append((model.get_record(item.root), False))
            bound = set(item.bindings.values() if item.op == "Block" else item.operands)
            for uid in item.operands if item.op in REVERSED_OPERANDS else item.operands[::-1]:
                source = model.get_source(uid)
                is_leaf = isinstance(source, Leaf)
                if isinstance(source, Leaf) and source not in self.layer_names:
                    self.layer_names[source] = [*(scope.partition(":")[2] for scope in item.name_scopes), item.name]
                stack.append((source, is_outside and uid in bound) if is_leaf else (source[0], is_outside))  # type: ignore[arg-type, index]

    @property
    def structure(self) -> list[object]:
        return [*((record.op, record.op_name) for record in self.records), *map(_describe_leaf, self.stored_variables)]

    def count_op(self, op: str) -> int:
        return Counter(record.op.replace("Stable", "") for record in self.records)[op.replace("Stable", "")]

    def group_constants(self) -> dict[str, list[Leaf]]:
        """By name, those that hold state or a user's data."""
        groups: dict[str, list[Leaf]] = {}
        for variable in self.stored_variables:
            if variable.kind == "Constant" and (
                variable.name or (variable in self.exposed and np.prod(variable.type.shape or ()) > 1)
            ):
                groups.setdefault(variable.name, []).append(variable)
        return groups


def _describe_leaf(variable: Leaf) -> str:
    return f"{variable.kind} '{variable.name}' [{format_shape(variable.type.shape)}]"


def _pair_leaves(description: str, ours: list[Leaf], theirs: list[Leaf]) -> list[tuple[Leaf, Leaf]]:
    if len(ours) != len(theirs):
        raise ValueError(f"it has {len(theirs)} {description}, but this model has {len(ours)}")
    for own, stored in zip(ours, theirs, strict=True):
        if _describe_leaf(own) != _describe_leaf(stored):
            raise ValueError(f"it has {_describe_leaf(stored)} where this model has {_describe_leaf(own)}")
    return list(zip(ours, theirs, strict=True))


def _pair_stored_variables(ours: _Traversal, theirs: _Traversal) -> list[tuple[Leaf, Leaf]]:
    """CNTK and other versions of ours may build a layer from other primitives and with other numbers."""
    if ours.structure == theirs.structure:
        return list(zip(ours.stored_variables, theirs.stored_variables, strict=True))
    pairs = _pair_leaves(
        "parameters",
        *([c for c in traversal.stored_variables if c.kind == "Parameter"] for traversal in (ours, theirs)),
    )
    for op in _INVARIANT_OPS:
        if ours.count_op(op) != theirs.count_op(op):
            raise ValueError(f"it has {theirs.count_op(op)} {op} nodes, but this model has {ours.count_op(op)}")
    own, stored = ours.group_constants(), theirs.group_constants()
    for name in own:
        if name in stored:
            pairs += _pair_leaves(f"constants named '{name}'", own[name], stored[name])
    if not pairs and all(any(group[0].type.shape for group in groups.values()) for groups in (own, stored)):
        raise ValueError("it has none of this model's constants")
    return pairs


def _check_layer_order(ours: _Traversal, theirs: _Traversal) -> None:
    """Parameters are paired by position, which would swap the weights of named branches that were reordered."""
    own_names, stored_names = (
        ["/".join(filter(None, each.layer_names[leaf])) for leaf in each.stored_variables if leaf.kind == "Parameter"]
        for each in (ours, theirs)
    )
    for own, stored in zip(own_names, stored_names, strict=True) if sorted(own_names) == sorted(stored_names) else ():
        if own != stored:
            raise ValueError(f"it has layer {stored!r:.60} where this model has {own!r:.60}; use load_weights")


def plan_restore(function: Function, model: StoredModel) -> Callable[[], None]:
    """Check everything, and return the function that makes the changes."""
    encoder = ModelEncoder(function)
    ours, theirs = _Traversal(StoredModel(encoder.dictionary)), _Traversal(model)
    _check_layer_order(ours, theirs)
    values: list[tuple[StoredVariable, np.ndarray]] = []
    for own, stored in _pair_stored_variables(ours, theirs):
        if stored.value is None:
            raise ValueError(f"it is corrupt: {_describe_leaf(stored)} has no value")
        if own.kind == "Parameter" and own.type.dtype != stored.type.dtype:
            raise ValueError(
                f"{_describe_leaf(own)} is {stored.value.dtype} there, but {np.dtype(own.type.dtype)} here"
            )
        if own.uid in encoder.stored_variables and (own.number is None or own.number != stored.number):
            values.append(
                (
                    encoder.stored_variables[own.uid],
                    stored.value.astype(encoder.stored_variables[own.uid].dtype, copy=False),
                )
            )
    own_random, stored_random = (
        [r for r in traversal.records if "rng_seed" in r.attributes] for traversal in (ours, theirs)
    )
    if [record.op for record in own_random] != [record.op for record in stored_random]:
        own_random = stored_random = []

    def commit() -> None:
        for variable, value in values:
            if variable._literal is None:
                variable._data = value
            elif value != variable.value:
                variable.value = value
        for own, stored in zip(own_random, stored_random, strict=True):
            encoder.nodes[own.uid].attributes.update({k: stored.attributes[k] for k in ("rng_seed", "rng_offset")})

    return commit
