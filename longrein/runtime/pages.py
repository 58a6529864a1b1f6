"""Memory for what a call holds of its whole prompt while it waits."""

import mmap
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", bound=np.generic)
_HEAP_BYTES = 2**16
_FLAGS = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
"""Linux can provide all the pages at once, which is quicker than a fault for each."""


def joined(arrays: Sequence[NDArray[T]]) -> NDArray[T]:
    """A large result gets pages of its own, which go back to the system when it is freed.

    An episode's next prompt is a little longer than its last. On the heap, none would fit where an earlier one was
    freed, and among many episodes each call would leave a gap of a whole prompt.
    """
    if (size := sum(array.nbytes for array in arrays)) < _HEAP_BYTES:
        return np.concatenate(arrays)
    return np.concatenate(arrays, out=np.frombuffer(mmap.mmap(-1, size, _FLAGS), arrays[0].dtype))
