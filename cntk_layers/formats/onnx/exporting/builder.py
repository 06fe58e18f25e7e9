"""The state of an export: the tensor of each variable, and the sizes of the dynamic axes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.formats.onnx.exporting.nodes import NodeBuilder, Operand
from cntk_layers.formats.onnx.exporting.tensors import PaddedLayout, Tensor
from cntk_layers.graph.variable import StoredVariable, Variable


class Builder(NodeBuilder):
    """Sizes belong to layout groups, not to axes: a Function that creates an axis names it alike at every use."""

    def __init__(
        self, layout_group_of: Mapping[Variable, LayoutGroup], weight_keys: Mapping[StoredVariable, str]
    ) -> None:
        super().__init__()
        self.layout_group_of = layout_group_of
        self.tensors: dict[Variable, Tensor] = {}
        self.initializer_names: dict[StoredVariable, str] = {}
        #: For one-hot variables, the index of each vector's 1.
        self.token_ids: dict[Variable, str] = {}
        #: For the output of each streamed delay: the start flags, [batch], and its state, [batch, offset, *shape].
        self.state_inputs: dict[Variable, tuple[str, str]] = {}
        #: For the output of each past_value: the state after the last valid step, [batch, offset, *shape].
        self.final_states: dict[Variable, str] = {}
        #: The first output of the instruction that is being converted.
        self.output: Variable = Variable()
        self._weight_keys = weight_keys
        self._batch_sizes: dict[LayoutGroup, str] = {}
        self._layouts: dict[LayoutGroup, PaddedLayout] = {}

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.output.dtype)

    def has_tensor(self, variable: Variable) -> bool:
        return variable in self.tensors or isinstance(variable, StoredVariable)

    def get_tensor(self, variable: Variable, dtype: np.dtype | None = None) -> Tensor:
        if isinstance(variable, StoredVariable) and variable._literal is not None:
            array = np.full(variable.shape, variable._literal, dtype or variable.dtype)
            return Tensor(self.get_name(array), 0, variable)
        if isinstance(variable, StoredVariable) and variable not in self.tensors:
            name = self.initializer_names[variable] = self.reserve_name(self._weight_keys.get(variable, variable.uid))
            self.initializers[name] = np.asarray(variable._contents(), variable.dtype)
            self.tensors[variable] = Tensor(name, 0, variable)
        tensor = self.tensors[variable]
        return tensor if dtype is None or dtype == variable.dtype else tensor._replace(name=self.cast(tensor, dtype))

    def make_output(self, name: str) -> Tensor:
        """The tensor of `output`, with all of its dynamic axes."""
        return Tensor(name, len(self.output.dynamic_axes), self.output)

    def get_batch_group(self, variable: Variable) -> LayoutGroup:
        group = self.layout_group_of[variable]
        return group.batch or group

    def define_batch_size(self, variable: Variable, tensor: Operand) -> None:
        self._batch_sizes.setdefault(self.get_batch_group(variable), self.Shape(tensor, end=1))

    def get_batch_size(self, variable: Variable) -> str:
        """The number of batch items, [1]."""
        return self._batch_sizes[self.get_batch_group(variable)]

    def define_layout(self, variable: Variable, lengths: str, width: str | None = None) -> PaddedLayout:
        """The layout of a new sequence axis. If its layout group has one already, that one is returned."""
        group = self.layout_group_of[variable]
        if group not in self._layouts:
            width = width or self.Max(self.ReduceMax(lengths), [1])
            mask = self.Less(self.make_step_indices(width), self.Unsqueeze(lengths, [1]))
            self._layouts[group] = PaddedLayout(lengths, width, mask)
        return self._layouts[group]

    def get_layout(self, variable: Variable) -> PaddedLayout:
        return self._layouts[self.layout_group_of[variable]]

    def make_step_indices(self, width: Operand) -> str:
        """0, 1, ... as [1, width]."""
        return self.Unsqueeze(self.Range(0, self.Squeeze(width), 1), [0])

    def take_steps(self, x: Operand, indices: str) -> str:
        """The steps at `indices`, [batch] or [batch, count], of each sequence. Indices are clipped to the width."""
        clipped = self.Min(self.Max(indices, 0), self.Sub(self.Gather(self.Shape(x), 1), 1))
        return self.GatherND(x, self.Unsqueeze(clipped, [-1]), batch_dims=1)

    def broadcast(self, x: Tensor, dynamic_rank: int | None = None) -> Tensor:
        """`x` repeated along all dynamic axes of its variable, or along the first `dynamic_rank` of `output`."""
        reference = x.variable if dynamic_rank is None else self.output
        dynamic_rank = len(reference.dynamic_axes) if dynamic_rank is None else dynamic_rank
        if x.dynamic_rank >= dynamic_rank:
            return x
        sizes = [self.get_batch_size(reference), *([self.get_layout(reference).width] if dynamic_rank == 2 else [])]
        unsqueezed = self.insert_axes(x, x.dynamic_rank, dynamic_rank - x.dynamic_rank)
        return Tensor(self.Expand(unsqueezed, self.concat_sizes(*sizes, [1] * len(x.shape))), dynamic_rank, x.variable)

    def fill_padding(self, x: Tensor, value: float = 0.0) -> str:
        """`x` with all of its dynamic axes, and `value` at the padding steps."""
        x = self.broadcast(x)
        if x.dynamic_rank < 2:
            return x.name
        mask = self.insert_axes(self.get_layout(x.variable).mask, 2, len(x.shape))
        return self.Where(mask, x, np.array(value, x.variable.dtype))

    def set_ranks(self, x: Tensor, dynamic_rank: int, static_rank: int) -> str:
        """`x` with this many dynamic and static axes. Those that are added or removed have size 1."""
        surplus = list(range(x.dynamic_rank, x.rank - static_rank))
        squeezed = self.Squeeze(x, surplus) if surplus else x
        return self.insert_axes(squeezed, x.dynamic_rank, dynamic_rank + static_rank - x.rank + len(surplus))

    def align_ranks(self, *operands: Tensor, static_rank: int = 0) -> list[str]:
        """The operands with equal ranks, so that ONNX broadcasts them as we do."""
        rank = max(x.dynamic_rank for x in operands) + max(static_rank, *(len(x.shape) for x in operands))
        return [self.insert_axes(x, x.dynamic_rank, rank - x.rank) for x in operands]

    def merge_dynamic_axes(self, x: Tensor) -> str:
        """`x` with exactly one dynamic axis."""
        if x.dynamic_rank < 2:
            return self.insert_axes(x, 0, 1 - x.dynamic_rank)
        return self.Reshape(x, self.concat_sizes([-1], self.Shape(x, start=2)))

    def restore_dynamic_axes(self, result: str, x: Tensor) -> str:
        """The inverse of `merge_dynamic_axes(x)`, applied to `result`."""
        if x.dynamic_rank == 1:
            return result
        return self.Reshape(result, self.concat_sizes(self.Shape(x, end=x.dynamic_rank), self.Shape(result, start=1)))
