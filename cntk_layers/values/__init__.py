"""Minibatch data on the host. NumPy only, so that readers can make it."""

from cntk_layers.values.array_view import NDArrayView
from cntk_layers.values.results import asarray
from cntk_layers.values.sparse_rows import SparseRows
from cntk_layers.values.value import Value, asvalue

__all__ = ["NDArrayView", "Value", "asarray", "asvalue"]
