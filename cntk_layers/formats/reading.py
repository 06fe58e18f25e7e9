"""Builds a graph from a stored model."""

from __future__ import annotations

import functools
from typing import Any

from cntk_layers.formats import decompositions  # noqa: F401
from cntk_layers.formats.block_attributes import decode_block_attributes
from cntk_layers.formats.matching import Match
from cntk_layers.formats.patterns import FOLD_RULES
from cntk_layers.formats.records import MAX_BLOCK_DEPTH, USER_FUNCTION, Leaf, Record, StoredModel
from cntk_layers.formats.user_ops import PENDING_USER_OP, ensure_output_count
from cntk_layers.graph.blocks import as_block
from cntk_layers.graph.function import Function, combine, composite
from cntk_layers.graph.inference import infer
from cntk_layers.graph.node import Body, NameScope, Node, components, leaves
from cntk_layers.graph.op import BLOCK, OPS, RowClass
from cntk_layers.graph.seeds import choose_seed
from cntk_layers.graph.variable import Constant, Parameter, StoredVariable, Variable, make_variable, placeholder

# A node's operand is a variable already, or the uid of one.
Operands = list[Variable | str]
# Their fold rules cover special cases. Any other primitive that has a rule must match it.
_OPTIONALLY_FOLDED_OPS = ("BatchNormalization", "PastValue", "FutureValue")


def build_function(model: StoredModel) -> Function:
    """The model's graph, with every type inferred."""
    root = _Builder(model).build_scope(model.root, {}, 0)
    if model.name and root.name and model.name != root.name:
        return combine(root.outputs, name=model.name)
    root.name = root.name or model.name
    return composite(root)


def assign_identity(node: Node, name: str, uid: str) -> None:
    """Give a node, and its outputs, the name and the uid that a file stores."""
    node.name, node.uid = name, uid
    for index, output in enumerate(node._outputs):
        output._name, output._uid = name, f"{uid}_Output_{index}"


class _Builder:
    def __init__(self, model: StoredModel) -> None:
        self.model = model
        self.variables: dict[Leaf, Variable] = {}
        self.built: set[Record] = set()
        # Blocks may share parts of their bodies, but a small file must not expand into a huge graph.
        self.node_budget = 4 * len(model.records) + 100
        self.updated = _find_updated_uids(model)
        self.get_name_scope = functools.cache(lambda stored: NameScope(stored.partition(":")[2]))

    def build_scope(self, root: Record, formals: dict[str, Variable], depth: int) -> Node:
        """The graph that `root` reaches without entering blocks."""
        if depth > MAX_BLOCK_DEPTH:
            raise ValueError(f"its blocks nest more than {MAX_BLOCK_DEPTH} deep")
        nodes: dict[Record, tuple[Node, Operands]] = {}
        pending = [root]
        while pending:
            record = pending.pop()
            if record not in nodes:
                nodes[record] = self.build_node(record, depth)
                sources = (self.model.get_source(uid) for uid in nodes[record][1] if isinstance(uid, str))
                pending.extend(source[0] for source in sources if not isinstance(source, Leaf))

        def resolve_variable(uid: str) -> Variable:
            source = self.model.get_source(uid)
            if isinstance(source, Leaf):
                return formals.get(uid) or self.get_leaf_variable(source, is_in_block=depth > 0)
            owner, index = nodes[source[0]][0], source[1]
            if owner.op is PENDING_USER_OP:
                ensure_output_count(owner, index + 1)
            if index >= len(owner._outputs):
                raise ValueError(f"it is corrupt: there is no output {uid!r:.60}")
            return owner._outputs[index]

        for node, operands in nodes.values():
            node.inputs = [resolve_variable(operand) if isinstance(operand, str) else operand for operand in operands]
        graph = [node for node, _ in nodes.values()]
        _check_cycles(graph)
        # A block's types are inferred with it, but its outputs and stored variables must be known before that.
        if depth == 0 or any(node.op is PENDING_USER_OP for node in graph):
            infer(graph)
        return graph[0]

    def get_leaf_variable(self, leaf: Leaf, is_in_block: bool) -> Variable:
        is_stored = leaf.kind in ("Parameter", "Constant")
        if is_in_block and not is_stored:
            raise ValueError(f"it is corrupt: a block uses {leaf.uid!r:.60}, which is not among its arguments")
        if leaf not in self.variables:
            self.variables[leaf] = self.create_stored_variable(leaf) if is_stored else _create_variable(leaf, leaf.uid)
        return self.variables[leaf]

    def create_stored_variable(self, leaf: Leaf) -> StoredVariable:
        if leaf.value is None:
            raise ValueError(f"it is corrupt: {leaf.uid!r:.60} has no value")
        kind = Parameter if leaf.kind == "Parameter" else Constant
        variable = kind(shape=leaf.type.shape, dtype=leaf.type.dtype, name=leaf.name)
        variable._uid, variable._data = leaf.uid, leaf.value
        if leaf.uid not in self.updated:
            variable._literal = leaf.number
        return variable

    def build_node(self, record: Record, depth: int) -> tuple[Node, Operands]:
        self.node_budget -= 1
        if self.node_budget < 0:
            raise ValueError("it is corrupt: its blocks contain each other")
        node, operands = self.fold_record(record) or self.convert_record(record, depth)
        node.custom_attributes = dict(record.custom_attributes)
        node.name_scopes = tuple(map(self.get_name_scope, record.name_scopes))
        assign_identity(node, record.name, node.uid if record in self.built else record.uid)
        self.built.add(record)
        if record.op == "UnpackSequenceOp" and record.name and len(node._outputs) > 1:
            node._outputs[1]._name += "_UnpackSequenceMask"
        return node, operands

    def fold_record(self, record: Record) -> tuple[Node, Operands] | None:
        for rule in FOLD_RULES.get(record.op_name if record.op == "Block" else (None, record.op), ()):
            match = Match(self.model, record)
            if not match.matches(rule.pattern):
                continue
            uids = match.arguments
            formals = [placeholder(self.get_formal(uid).type.shape if record.bindings else None) for uid in uids]
            if (function := rule.build(*formals, **match.wildcards)) is None:
                continue
            node = function._root
            if not all(isinstance(operand, StoredVariable) or operand in formals for operand in node.inputs):
                pairs = [(formal, formal) for formal in formals]
                node = as_block(function, pairs, record.op_name or record.op)._root
            actuals = {formal: record.bindings.get(uid, uid) for formal, uid in zip(formals, uids, strict=True)}
            return node, [actuals.get(operand, operand) for operand in node.inputs]
        return None

    def get_formal(self, uid: str) -> Leaf:
        leaf = self.model.get_source(uid)
        if not isinstance(leaf, Leaf) or leaf.kind != "Placeholder":
            raise ValueError(f"it is corrupt: the argument {uid!r:.60} of a block is not a placeholder")
        return leaf

    def convert_record(self, record: Record, depth: int) -> tuple[Node, Operands]:
        if record.op == "Block":
            formals = {uid: _create_variable(self.get_formal(uid)) for uid in record.bindings}
            root = self.build_scope(self.model.get_record(record.root), formals, depth + 1)
            captured: list[Any] = [leaf for leaf in leaves(root) if isinstance(leaf, StoredVariable)]
            body = Body(record.op_name, root, list(formals.values()))
            node = Node(BLOCK, (), decode_block_attributes(record.attributes), body=body)
            return node, [*captured, *record.bindings.values()]
        if record.op == USER_FUNCTION:
            return Node(PENDING_USER_OP, (), {"stored": record.attributes}), list(record.operands)
        if record.op not in OPS:
            raise ValueError(f"it uses the op {record.op}, which is not supported")
        if (None, record.op) in FOLD_RULES and record.op not in _OPTIONALLY_FOLDED_OPS:
            raise ValueError(f"it is corrupt: {record.op} cannot have {len(record.operands)} operands")
        op, attributes = OPS[record.op], dict(record.attributes)
        if "rng_offset" in attributes:
            attributes.update(rng_seed=choose_seed(attributes.get("rng_seed")), auto_seed=False)
        return Node(op, (), attributes), list(record.operands)


def _create_variable(leaf: Leaf, uid: str = "") -> Variable:
    needs_gradient = leaf.needs_gradient or leaf.kind == "Placeholder"
    return make_variable(leaf.kind, leaf.type, leaf.name, needs_gradient, uid)


def _find_updated_uids(model: StoredModel) -> set[str]:
    """The uids that some op writes to; such a constant must not be compiled in as a number."""
    written = {"Assign": slice(0, 1), "BatchNormalization": slice(3, None)}
    records = model.records.values()
    pending = [uid for record in records if record.op in written for uid in record.operands[written[record.op]]]
    actuals = {formal: actual for record in records for formal, actual in record.bindings.items()}
    updated: set[str] = set()
    while pending:
        uid = pending.pop()
        if uid not in updated:
            updated.add(uid)
            pending.append(actuals.get(uid, uid))
    return updated


def _check_cycles(graph: list[Node]) -> None:
    """A cycle needs a delay, or a block, which may hold one."""

    def get_immediate_dependencies(node: Node) -> list[Node]:
        may_delay = node.op.rows is RowClass.DELAY or node.body
        read_operands = (v for index, v in enumerate(node.inputs) if index not in node.op.references)
        return [] if may_delay else [variable._node for variable in read_operands if variable._node]

    for group in components(graph, get_immediate_dependencies):
        if len(group) > 1 or group[0] in get_immediate_dependencies(group[0]):
            raise ValueError(f"it is corrupt: {group[0].label} depends on its own output")
