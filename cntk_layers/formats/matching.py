"""Recognises a pattern in a stored graph, by its structure."""

from __future__ import annotations

from typing import Any

from cntk_layers.formats.patterns import Argument, PatternNode, Wildcard
from cntk_layers.formats.records import MAX_BLOCK_DEPTH, Leaf, Record, StoredModel


class Match:
    """One match attempt. Within a block it inlines inner blocks, and arguments must be the block's own."""

    def __init__(self, model: StoredModel, record: Record) -> None:
        self._model, self._record = model, record
        self._is_block = record.op == "Block"
        self._inner_bindings: dict[str, str] = {}
        self._arguments: dict[int, str] = {}
        self.wildcards: dict[str, Any] = {}

    @property
    def arguments(self) -> list[str]:
        """The uid bound to each `Argument`, in order."""
        return [uid for _, uid in sorted(self._arguments.items())]

    def matches(self, pattern: PatternNode) -> bool:
        if not self._is_block:
            return self._match_node(pattern, self._record)
        root = self._model.get_record(self._record.root)
        is_match = self._match_operand(pattern, root.operands[0] if _is_unary_combine(root) else f"{root.uid}_Output_0")
        return is_match and self.arguments == list(self._record.bindings) and self._has_one_output(root)

    def _has_one_output(self, root: Record) -> bool:
        for _ in range(MAX_BLOCK_DEPTH):
            if root.op != "Block":
                return root.op != "Combine" or _is_unary_combine(root)
            root = self._model.get_record(root.root)
        return False

    def _resolve(self, uid: str) -> tuple[str, Leaf | tuple[Record, int]]:
        for _ in range(2 * MAX_BLOCK_DEPTH):
            if uid in self._inner_bindings:
                uid = self._inner_bindings[uid]
                continue
            source = self._model.get_source(uid)
            if not self._is_block or isinstance(source, Leaf) or source[0].op != "Block":
                return uid, source
            block, index = source
            self._inner_bindings.update(block.bindings)
            root = self._model.get_record(block.root)
            uid = root.operands[index] if root.op == "Combine" else f"{root.uid}_Output_{index}"
        raise ValueError(f"its blocks nest more than {MAX_BLOCK_DEPTH} deep")

    def _match_operand(self, pattern: Any, uid: str) -> bool:
        uid, source = self._resolve(uid)
        if isinstance(pattern, Argument):
            return self._arguments.setdefault(pattern.operand_index, uid) == uid
        if isinstance(source, Leaf):
            # A primitive's integer operands, such as a top-N count, may be named and have axes of size 1.
            value = source.number if self._is_block else source.scalar
            return value is not None and not isinstance(pattern, PatternNode) and self._match_value(pattern, value)
        return isinstance(pattern, PatternNode) and source[1] == 0 and self._match_node(pattern, source[0])

    def _match_node(self, pattern: PatternNode, record: Record) -> bool:
        operands = tuple(map(Argument, range(len(record.operands)))) if ... in pattern.operands else pattern.operands
        if record.op != pattern.op or len(operands) != len(record.operands):
            return False
        if isinstance(pattern.attributes, Wildcard):
            self.wildcards.update(record.attributes)
        elif not all(
            self._match_value(expected, record.attributes.get(key)) for key, expected in pattern.attributes.items()
        ):
            return False
        return all(map(self._match_operand, operands, record.operands))

    def _match_value(self, pattern: Any, value: Any) -> bool:
        if isinstance(pattern, Wildcard):
            return self.wildcards.setdefault(pattern.name, value) == value
        if isinstance(pattern, tuple):
            return (
                isinstance(value, tuple) and len(value) == len(pattern) and all(map(self._match_value, pattern, value))
            )
        return pattern == value


def _is_unary_combine(record: Record) -> bool:
    return record.op == "Combine" and len(record.operands) == 1
