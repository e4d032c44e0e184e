"""NumPy views of a head's tensors. Making them anew would cost as much as a live step."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class Views(Generic[T]):
    """Keeps what a function makes of some tensors until one of them moves. A copy starts empty."""

    def __init__(self) -> None:
        self._kept: tuple[list[int], T] | None = None

    def of(self, tensors: Iterable[Any], outputs: int, make: Callable[[], T]) -> T:
        key, kept = [outputs, *map(Tensor.data_ptr, tensors)], self._kept
        if kept is None or kept[0] != key:
            kept = self._kept = key, make()
        return kept[1]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Views, ()
