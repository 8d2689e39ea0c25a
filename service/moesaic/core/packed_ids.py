"""A prompt's token ids, as bytes."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

ID_BYTES = 4


class PackedIds(Sequence[int]):
    """Equals the tuple of its ids. Checking, hashing and sending it makes no Python integers."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    @staticmethod
    def of(ids: Iterable[int]) -> "PackedIds":
        """Raises OverflowError for an id that is no int32."""
        return ids if isinstance(ids, PackedIds) else PackedIds(array("i", ids).tobytes())

    def __len__(self) -> int:
        return len(self.data) // ID_BYTES

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[int, ...]: ...

    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        view = memoryview(self.data).cast("i")
        return tuple(view[index]) if isinstance(index, slice) else view[index]

    def __iter__(self) -> Iterator[int]:
        return iter(memoryview(self.data).cast("i"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(np.frombuffer(self.data, np.int32), dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return self.data == other.data if isinstance(other, PackedIds) else self[:] == other

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return repr(self[:])
