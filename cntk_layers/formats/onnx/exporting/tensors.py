"""How a variable's value is represented in an exported graph."""

from __future__ import annotations

from typing import NamedTuple

from cntk_layers.graph.types import Shape
from cntk_layers.graph.variable import Variable


class Tensor(NamedTuple):
    """A variable's value. It has the variable's first `dynamic_rank` dynamic axes, and broadcasts along the rest."""

    name: str
    dynamic_rank: int
    variable: Variable

    @property
    def shape(self) -> Shape:
        return self.variable.shape

    @property
    def rank(self) -> int:
        return self.dynamic_rank + len(self.shape)

    def get_axis(self, static_axis: int) -> int:
        """The tensor's axis for a static axis of the variable."""
        return self.dynamic_rank + static_axis % len(self.shape)


class PaddedLayout(NamedTuple):
    """The names of the tensors that describe a sequence axis."""

    #: The length of each sequence, [batch].
    lengths: str
    #: The padded length, [1]. Every tensor of the layout group has exactly this many steps.
    width: str
    #: Whether each step is valid, [batch, width].
    mask: str
