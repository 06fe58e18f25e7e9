"""The device arrays of parameters and constants, and their protection from donation while a call reads them."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from cntk_layers.graph.storage import check_not_forked, storage_lock
from cntk_layers.graph.variable import StoredVariable

_MIN_AWAITED_SIZE = 2**18
_borrowers: set[BorrowedArrays] = set()


def get_device_array(variable: StoredVariable) -> jax.Array:
    """Return the array of a parameter or a constant, which moves to the device on first use."""
    if not isinstance(variable._data, jax.Array):
        # A copy, since `device_put` may alias NumPy's memory, which cannot be donated.
        variable._data = copy_to_device(variable._contents())
    return variable._data


def copy_to_device(array: np.ndarray | jax.Array) -> jax.Array:
    """Return a device copy of `array` that is safe to donate."""
    check_not_forked()
    # A signal handler can get here while the interrupted code is being traced.
    with jax.ensure_compile_time_eval(), jax.enable_x64(array.dtype.itemsize == 8):
        copy = jax.device_put(array, may_alias=False)
    # A failed allocation must raise before the caller drops the original. Small arrays, which programs assign between
    # steps, must not wait for the device.
    return copy.block_until_ready() if array.size >= _MIN_AWAITED_SIZE else copy


class BorrowedArrays:
    """A scope that yields the arrays of `variables`, all from the same training step. No thread donates them in it.

    Unlike `storage_lock`, it blocks nobody while a call compiles, or runs callbacks on other threads.
    """

    __slots__ = ("_variables", "arrays")

    def __init__(self, variables: Sequence[StoredVariable]) -> None:
        self._variables = variables

    def __enter__(self) -> list[jax.Array]:
        with storage_lock:
            self.arrays = list(map(get_device_array, self._variables))
            _borrowers.add(self)
        return self.arrays

    def __exit__(self, *_: object) -> None:
        _borrowers.discard(self)


def copy_borrowed_arrays[Tree](tree: Tree) -> Tree:
    """Return `tree` with a copy in place of each borrowed array. Hold `storage_lock` until it has been donated."""
    if not _borrowers:
        return tree
    borrowed_ids = {id(array) for borrower in _borrowers.copy() for array in borrower.arrays}
    return jax.tree.map(lambda array: copy_to_device(array) if id(array) in borrowed_ids else array, tree)
