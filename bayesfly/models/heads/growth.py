"""Append classes to a table without copying all of it each time.

A table that has to move gets a quarter more room than it needs, as Python's lists do. Adding the
classes one by one then costs no more than a few copies of the final table.
"""

import torch
from torch import Tensor


def with_room(table: Tensor) -> Tensor:
    """A matrix from `add_columns` together with its spare columns, which are zero."""
    if table.is_contiguous():
        return table
    return table.as_strided((len(table), table.stride(0)), table.stride())


def add_columns(table: Tensor, n: int) -> Tensor:
    """``table`` with ``n`` more zeros on its last axis. A matrix becomes a view of a wider one."""
    if table.ndim != 2:
        return torch.nn.functional.pad(table, (0, n))
    room, columns = with_room(table), table.shape[1] + n
    if room.shape[1] < columns:
        room = torch.nn.functional.pad(table, (0, n + columns // 4))
    return room[:, :columns]


def add_rows(table: Tensor, n: int, fill: float, room: Tensor | None) -> tuple[Tensor, Tensor]:
    """``table`` with ``n`` more rows of ``fill``, and the room to pass in at the next call."""
    rows = len(table) + n
    if room is None or room.data_ptr() != table.data_ptr() or len(room) < rows:
        room = table.new_empty((rows + rows // 4, *table.shape[1:]))
        room[: len(table)] = table
        room[len(table) :] = fill
    room[len(table) : rows] = fill
    return room[:rows], room
