"""What the inputs and outputs of an estimator's model stand for, which `merge` compares."""

from typing import Any, NamedTuple

import numpy as np

_TOLERANCE = 0.25  # spreads, by which the scales of shards may differ


class Meaning(NamedTuple):
    """Each of ``numbered`` is a list in the model's order. The scales have an entry an input."""

    numbered: dict[str, list[Any]]
    centres: np.ndarray
    spreads: np.ndarray


def check_same(mine: Meaning | None, theirs: Meaning | None) -> None:
    if mine is None and theirs is None:
        return
    if mine is None or theirs is None:
        raise ValueError("only one of the shards belongs to an estimator, which scales its inputs")
    for what, order in mine.numbered.items():
        if order != theirs.numbered[what]:
            raise ValueError(
                f"the shards' estimators have numbered their {what} differently. Labels are "
                "numbered as they first appear, or as classes= lists them"
            )
    apart = np.abs(mine.centres - theirs.centres) + np.abs(mine.spreads - theirs.spreads)
    if (apart > _TOLERANCE * mine.spreads).any():
        raise ValueError("the shards' estimators have scaled their columns or targets differently")
