"""The fly circuit: a sparse expansion under a Bayesian head."""

import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from bayesfly.common import checks
from bayesfly.common.batch import (
    BadRowError,
    array,
    clean_numbers,
    column_names,
)
from bayesfly.models.categories import CELLS_A_CATEGORY, LOUDNESS, CategoryInputs
from bayesfly.models.chain import Chain
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads import registry
from bayesfly.models.heads.base import Head
from bayesfly.models.meaning import Meaning, check_same
from bayesfly.models.standardise import centre_and_gain
from bayesfly.models.structure import gaussians
from bayesfly.models.training_state import training_state

WIDE = 128  # inputs, from which on they are wired as an image or an embedding, not as a table


class FlyModel(Chain):
    """A frozen `FlyExpansion` and a Bayesian head: (n, ...) to logits (n, n_classes).

    Args:
        in_features: Width of the input. Images are flattened.
        n_classes: Number of classes. `add_classes` adds more later.
        head: ``"mean-field"`` for inputs that drift under fixed classes, ``"full"`` for the best
            accuracy as new classes arrive, ``"dirichlet"`` for new classes at the least cost, or
            ``"adaptive"`` for a stream whose order matters, such as a table in time order.
            A `Head` of your own, as a class or an instance, may stand here too.
        kenyon_cells: Width of the code.
        synaptic_degree: Inputs a cell.
        coding_level: The fraction of cells that fire.
        weights: The wiring's weights, as in `FlyExpansion`.
        offset: Whether each cell has a random offset, as in `FlyExpansion`.
        prior: The mean-field head's prior deviation, the full head's ridge penalty, or a
            Dirichlet cell's total pseudo-count.
        balanced: Make a conjugate head weight each class by the inverse of its count.
        delay: How many rows late the adaptive head's labels come.
        seed: Fixes the wiring. Shards that are to be merged need the same one.

    Whatever is None gets a value that suits the head and the width of the input.

    >>> model = FlyModel(4, 3, head="full", seed=0)
    >>> model.expansion.kenyon_cells, model.expansion.active_cells
    (2000, 200)
    """

    expansion: FlyExpansion
    head: Head
    _shares_state = True
    _meaning: Meaning | None = None  # if it belongs to an estimator

    @torch.inference_mode(False)
    def __init__(
        self,
        in_features: int,
        n_classes: int,
        *,
        head: registry.Choice = "mean-field",
        kenyon_cells: int | None = None,
        synaptic_degree: int | None = None,
        coding_level: float | None = None,
        weights: str | None = None,
        offset: bool | None = None,
        prior: float | None = None,
        balanced: bool = False,
        delay: int = 0,
        seed: int | None = None,
    ) -> None:
        wide = checks.count("in_features", in_features) >= WIDE
        cells = None if kenyon_cells is None else checks.count("kenyon_cells", kenyon_cells)
        usual = registry.wiring_for(head, wide, cells)
        expansion = FlyExpansion(
            in_features,
            usual.cells,
            min(usual.degree, in_features) if synaptic_degree is None else synaptic_degree,
            usual.coding_level if coding_level is None else coding_level,
            weights=weights or usual.weights,
            offset=not wide if offset is None else offset,
            subtract_kth=True,
            unit_length=True,
            seed=seed,
        )
        readout = registry.resolve(
            head,
            wide,
            cells,
            n_classes,
            expansion,
            prior=None if prior is None else checks.positive("prior", prior),
            balanced=True if balanced else None,
            delay=checks.count("delay", delay, minimum=0) or None,
        )
        super().__init__(OrderedDict(expansion=expansion, head=readout))

    @property
    def n_classes(self) -> int:
        """The number of classes at present."""
        return self.head.out_features

    def add_classes(self, n: int) -> None:
        """Append ``n`` classes. What the model and its learner know of the others is kept."""
        with (training := training_state(self)).lock:
            training.settle()
            self.head.add_classes(n)

    def _room(self) -> tuple[int, int]:
        # The numbers and the units of categories that a table's `Batch` may have.
        if (inputs := self.expansion._category_inputs) is not None:
            return len(inputs.numbers), len(inputs.units) + 1
        return self.expansion.in_features, self.head._category_units

    def _make_room(self, numbers: int, categories: int, seed: int) -> None:
        # Grow to at least that, in steps that do not depend on how the rows were cut into calls.
        expansion, (old_numbers, units) = self.expansion, self._room()
        if numbers <= old_numbers and categories <= units:
            return
        inputs = expansion._category_inputs
        if self.head._reads_categories:
            self.head._make_room(inputs=numbers, categories=categories)
        if numbers > old_numbers:
            added = expansion._add_inputs(numbers - old_numbers, seed)
            inputs = inputs and inputs._replace(numbers=np.r_[inputs.numbers, added])
        while units < categories and not self.head._reads_categories:
            if inputs is None:
                own = np.arange(expansion.in_features)
                inputs = CategoryInputs(own, own[:0], LOUDNESS * expansion._typical_deviation())
            cells = max(CELLS_A_CATEGORY, math.ceil(expansion.kenyon_cells / 1000))
            added = expansion._add_inputs(min(max(4 * units, 16), categories) - units, seed, cells)
            inputs, units = inputs._replace(units=np.r_[inputs.units, added]), units + len(added)
        expansion._category_inputs = inputs

    def adapt(self, x: Any) -> "FlyModel":
        """Fix the inputs' centre and scale from a sample of rows, and return the model.

        This is refused once learning has begun, since it would move every code. The sample must
        not hold future or test data.
        """
        training, expansion = training_state(self), self.expansion
        # An optimizer leaves no steps on the clock, but it does move the means off zero.
        if training.steps or any(g.mu.any() for g in gaussians(self).values()):
            raise ValueError(
                "adapt is refused once learning has begun: it would move the old codes"
            )
        names, rows = column_names(x), array(x, "x")
        if rows.ndim < 2 or not len(rows) or rows[0].size != expansion.in_features:
            raise ValueError(
                f"adapt needs rows of {expansion.in_features} features, got the shape {rows.shape}"
            )
        try:
            rows = clean_numbers(rows.reshape(len(rows), -1), np.float64, names=names)
        except BadRowError as error:
            raise error.located(0) from None
        centre, gain = centre_and_gain(rows, may_share=expansion.in_features >= WIDE)
        expansion.centre.copy_(torch.from_numpy(centre))
        expansion.gain.copy_(torch.from_numpy(gain))
        training.columns = names
        return self

    def merge(self, other: "FlyModel") -> "FlyModel":
        """Add what another shard has learned to this conjugate head, and return the model.

        With an infinite window, the result is the posterior of one pass over both shards' data.
        """
        if not isinstance(other, FlyModel) or type(other.head) is not type(self.head):
            raise ValueError("shards must be FlyModels with the same kind of head")
        check_same(self._meaning, other._meaning)
        mine, theirs = self.expansion.state_dict(), other.expansion.state_dict()
        same = mine.keys() == theirs.keys() and all(
            torch.equal(mine[name].cpu(), theirs[name].cpu()) for name in mine
        )
        if not same or self.expansion.active_cells != other.expansion.active_cells:
            raise ValueError(
                "the shards' codes differ: give them the same seed, sizes and adapt, "
                "or copy one model before training"
            )
        training, added = training_state(self), training_state(other)
        if training.columns and added.columns and training.columns != added.columns:
            raise ValueError(f"the shards' columns differ: {training.columns} and {added.columns}")
        first, second = sorted((training.lock, added.lock), key=id)  # one order, so no deadlock
        with first, second:
            self.head.merge(other.head)
            if not training.steps:
                training.likelihood = added.likelihood
            training.merge_sketch(added)
            training.steps += added.steps
            training.columns = training.columns or added.columns
        return self
