"""`NDArrayView`: one dense or sparse tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cntk_layers.graph.device import DeviceDescriptor, cpu
from cntk_layers.graph.type_aliases import DTypeLike, FeedData, ShapeLike, SparseMatrix, TensorLike
from cntk_layers.graph.types import DTYPES, as_dtype, as_shape
from cntk_layers.values.raw import RawInterface
from cntk_layers.values.sparse_rows import SparseRows, copy_as_dense, is_scipy_sparse


class NDArrayView:
    """A tensor on the host, initially zero.

    Args:
        shape: The size of each axis.
        data_type: float32, float64 or float16.
        device: Accepted for compatibility. Data moves to a device when a model needs it.

    Example:
        >>> view = C.NDArrayView.from_dense(np.arange(6.0).reshape(2, 3))
        >>> view.slice_view([1, 0], [2]).asarray()
        array([3., 4.])
    """

    is_read_only = False

    def __init__(self, shape: ShapeLike, data_type: DTypeLike, device: DeviceDescriptor | None = None) -> None:
        self.contents: np.ndarray | SparseRows = np.zeros(as_shape(shape), as_dtype(data_type))

    @classmethod
    def of(cls, contents: np.ndarray | SparseRows, read_only: bool = False) -> NDArrayView:
        """Wrap existing storage.

        Args:
            contents: A dense array or sparse rows.
            read_only: Whether to mark the result as read-only.

        Returns:
            A view of `contents`, without a copy.
        """
        view = cls.__new__(cls)
        view.contents, view.is_read_only = contents, read_only
        return view

    @staticmethod
    def from_dense(
        np_array: np.ndarray | np.generic,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
        borrow: bool = False,
    ) -> NDArrayView:
        """Convert a NumPy array.

        Args:
            np_array: The array. An element type that is not floating-point becomes float32.
            device: Accepted for compatibility. Data moves to a device when a model needs it.
            read_only: Whether to mark the result as read-only.
            borrow: Whether to share the array's memory where possible, instead of copying it.

        Returns:
            A dense tensor of the same shape.
        """
        if not isinstance(np_array, (np.ndarray, np.generic)):
            raise TypeError(f"from_dense takes a NumPy array, got {type(np_array).__name__}")
        return NDArrayView.of(to_float_array(np_array, copy=not borrow), read_only)

    @staticmethod
    def from_csr(
        csr_array: SparseMatrix,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
        borrow: bool = False,
        shape: ShapeLike | None = None,
    ) -> NDArrayView:
        """Convert a SciPy sparse matrix.

        Args:
            csr_array: The matrix.
            device: Accepted for compatibility. Data moves to a device when a model needs it.
            read_only: Whether to mark the result as read-only.
            borrow: Accepted for compatibility. Sparse data is always copied.
            shape: Another shape with the same number of elements.

        Returns:
            A sparse tensor.
        """
        if not is_scipy_sparse(csr_array):
            raise TypeError(f"from_csr takes a SciPy sparse matrix, got {type(csr_array).__name__}")
        view = NDArrayView.of(SparseRows.from_scipy([csr_array]), read_only)
        return view if shape is None else view.as_shape(shape)

    @staticmethod
    def from_data(
        data: FeedData, device: DeviceDescriptor | None = None, read_only: bool = False, borrow: bool = False
    ) -> NDArrayView:
        """Convert dense or sparse data.

        Args:
            data: An array, nested lists of numbers, a SciPy sparse matrix, or an `NDArrayView`, which is returned as it
                is.
            device: Accepted for compatibility. Data moves to a device when a model needs it.
            read_only: Whether to mark the result as read-only.
            borrow: Whether to share a dense array's memory where possible, instead of copying it.

        Returns:
            The result of `from_dense` or `from_csr`.
        """
        if isinstance(data, NDArrayView):
            return data
        if is_scipy_sparse(data):
            return NDArrayView.from_csr(cast(SparseMatrix, data), device, read_only, borrow)
        return NDArrayView.from_dense(to_float_array(data, copy=False), device, read_only, borrow)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self.contents.shape

    @property
    def dtype(self) -> type[np.floating]:
        """The NumPy element type."""
        return self.contents.dtype.type

    @property
    def is_sparse(self) -> bool:
        """Whether only the non-zero elements are stored."""
        return isinstance(self.contents, SparseRows)

    @property
    def device(self) -> DeviceDescriptor:
        """Where it is stored, which is always the CPU."""
        return cpu()

    def to_ndarray(self) -> np.ndarray:
        """A dense copy."""
        return copy_as_dense(self.contents)

    def asarray(self) -> Any:
        """A copy: a CSR matrix if it is sparse and has two axes, else a NumPy array."""
        if isinstance(self.contents, SparseRows) and len(self.shape) == 2:
            return self.contents.to_scipy()
        return self.to_ndarray()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.to_ndarray(), dtype)

    def as_shape(self, shape: ShapeLike) -> NDArrayView:
        """Reshape the tensor.

        Args:
            shape: A shape with the same number of elements.

        Returns:
            A view of the same elements.
        """
        dims = as_shape(shape)
        if math.prod(dims) != math.prod(self.shape):
            raise ValueError(f"a tensor of shape {self.shape} cannot be viewed with shape {dims}")
        return RawView.of(self.contents.reshape(dims), self.is_read_only)

    def slice_view(self, start_offset: Sequence[int], extent: Sequence[int], read_only: bool = True) -> NDArrayView:
        """Select a rectangular part.

        Args:
            start_offset: The first index along each axis.
            extent: The size along each axis. Leading axes that it omits are dropped.
            read_only: Whether to mark the result as read-only.

        Returns:
            A tensor of shape `extent`.
        """
        sizes = (1,) * (len(self.shape) - len(extent)) + tuple(extent)
        bounds = list(zip(start_offset, sizes, self.shape, strict=False))
        is_inside = all(0 <= start and 0 < size <= limit - start for start, size, limit in bounds)
        if not is_inside or not len(start_offset) == len(sizes) == len(self.shape):
            raise ValueError(f"a tensor of shape {self.shape} has no part of shape {extent} at {start_offset}")
        contents = self.contents
        if isinstance(contents, SparseRows):
            rows = contents.to_scipy()[start_offset[0] : start_offset[0] + sizes[0]]
            contents = rows.toarray().reshape(sizes[0], *self.shape[1:])
            bounds[0] = 0, sizes[0], sizes[0]
        part = contents[tuple(slice(start, start + size) for start, size, _ in bounds)].reshape(extent)
        return self.of(SparseRows.from_dense(part) if self.is_sparse and part.ndim > 1 else part, read_only)

    def deep_clone(self, *args: DeviceDescriptor | bool) -> NDArrayView:
        """Copy the tensor.

        Args:
            *args: Optionally a device, and then whether the copy is read-only.

        Returns:
            An equal tensor with its own storage.
        """
        return RawView.of(copy_contents(self.contents), parse_read_only_flag(args, self.is_read_only))

    def copy_from(self, source: TensorLike) -> None:
        """Overwrite the elements of this dense, writable tensor.

        Args:
            source: A tensor of the same shape.
        """
        if self.is_read_only or not isinstance(self.contents, np.ndarray):
            raise RuntimeError("a read-only or sparse NDArrayView cannot be written to")
        self.contents[...] = np.asarray(source).reshape(self.shape)

    def __repr__(self) -> str:
        return f"NDArrayView([{' x '.join(map(str, self.shape))}], CPU)"


class RawView(RawInterface, NDArrayView):
    """What the methods of CNTK's C++ layer, such as `as_shape` and `deep_clone`, return."""


def copy_contents(contents: np.ndarray | SparseRows) -> np.ndarray | SparseRows:
    """Storage that writes to `contents` do not change. Sparse rows are immutable, so they are shared."""
    return contents if isinstance(contents, SparseRows) else contents.copy()


def to_float_array(data: Any, copy: bool = True) -> np.ndarray:
    """An array that keeps its own precision if it has one, and is float32 otherwise."""
    dtype = getattr(data, "dtype", None)
    return np.array(data, dtype if dtype in DTYPES else np.float32, copy=copy or None, order="C")


def parse_read_only_flag(arguments: Sequence[Any], default: bool) -> bool:
    """`deep_clone` takes a device, a read-only flag, or both."""
    return arguments[-1] if arguments and isinstance(arguments[-1], bool) else default
