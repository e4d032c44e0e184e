"""Which of the user's columns each part of an encoded row came from."""

import numpy as np

from bayesfly.tables.columns import calendar, dicts, values, words
from bayesfly.tables.columns.text import TIME
from bayesfly.tables.encoding.encoder import TableEncoder

OTHERS = "(other keys)"  # of dicts, for which there was no room among the columns


class Owners:
    """A column is its position in ``names``. What belongs to none has the position -1, the last.

    Attributes:
        inputs: The column of each input.
        slots: That of each slot of a category.
        times: The columns that hold times.
    """

    def __init__(self, encoder: TableEncoder) -> None:
        layout = encoder.columns.layout
        self.names = encoder.columns.names + [OTHERS] * (not dicts.room(layout))
        position = {name: at for at, name in enumerate(self.names)}
        self.inputs, self.slots = np.full(encoder.width, -1), np.full(layout.slots, -1)
        sources = encoder.scales["source"].astype(int).tolist()
        self.inputs[: len(sources)] = [position[layout.owners[at].name] for at in sources]
        self.times: list[int] = []
        for name, (field, _, time_slot, slot) in layout.places.items():
            if field.category:
                self.slots[slot] = position[name]
            if field.quantity and field.quantity.kind == TIME:
                self.slots[time_slot : time_slot + calendar.CATEGORIES] = position[name]
                self.times.append(position[name])
        self._flags = {values.key(name): position[name] for name in layout.names}
        self._texts = {
            values.key(name) & words.COLUMN_BITS: position[name] for name in layout.texts
        }

    def of_keys(self, keys: np.ndarray) -> np.ndarray:
        """For flags and words, which have no slots of their own."""
        found = [
            self._texts.get(key & words.COLUMN_BITS, -1)
            if key >= words.FIRST_KEY
            else self._flags.get(key, -1)
            for key in keys.ravel().tolist()
        ]
        return np.array(found, int).reshape(keys.shape)
