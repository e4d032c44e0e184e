"""One method under one seed: train it, and measure what it has become."""

import copy
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from bayesfly.data import Scenario, Task
from bayesfly.evaluation.calibration import expected_calibration_error
from bayesfly.evaluation.ood import ood_auroc
from bayesfly.inference import Learner, fit_stream, streams

_THRESHOLD, _WARM_UP_ROWS = 0.95, 128
_seeding = threading.Lock()


@dataclass(frozen=True, repr=False)
class Run:
    """What `compare` keeps of one method under one seed. The plots take it as a `FitResult`.

    Attributes:
        seed: That of the model and of its training.
        figures: By the names of the table's columns. Shares are fractions.
        accuracy_matrix: As in `FitResult`.
        task_names: The same.
        task_ends: The same.
        history: The ``samples``, ``loss`` and ``accuracy`` of each bin.
    """

    seed: int
    figures: dict[str, float]
    accuracy_matrix: np.ndarray
    task_names: list[str]
    task_ends: list[int]
    history: Any

    @classmethod
    def _of(cls, stored: dict[str, Any]) -> "Run":
        history = SimpleNamespace(**{k: np.array(v) for k, v in stored["history"].items()})
        arrays: Any = {"accuracy_matrix": np.array(stored["accuracy_matrix"]), "history": history}
        return cls(**stored | arrays)

    def __repr__(self) -> str:
        return f"Run(seed={self.seed}, figures={self.figures})"


class Job(NamedTuple):
    factory: Callable[..., nn.Module]
    arguments: dict[str, Any]  # of `fit_stream`
    scenario: Scenario
    unfamiliar: Any
    seed: int
    threads: int

    def model(self) -> nn.Module:
        """A new one, whose weights follow from the seed."""
        parameters = inspect.signature(self.factory).parameters.values()
        wants_seed = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
        with _seeding, torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            # A copy, or a backbone that the factory shares would carry one run into the next.
            return copy.deepcopy(self.factory(self.seed) if wants_seed else self.factory())

    def __call__(self) -> dict[str, Any]:
        """The fields of a `Run`, as JSON data."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.random.fork_rng(devices=[]):
                self._warm_up()
                result = self._fit(self.scenario)
                matrix = result.accuracy_matrix
                figures = self._figures(result.learner, matrix) | {"seconds": result.seconds}
        finally:
            torch.set_num_threads(before)
        history = {n: getattr(result.history, n).tolist() for n in ("samples", "loss", "accuracy")}
        tasks = {"task_names": result.task_names, "task_ends": result.task_ends}
        found = {"figures": figures, "accuracy_matrix": matrix.tolist(), "history": history}
        return {"seed": self.seed} | tasks | found

    def _fit(self, stream: Any, **changes: Any) -> Any:
        # A replay or a likelihood has a state, which each run must have to itself.
        own = {k: v if k == "callback" else copy.deepcopy(v) for k, v in self.arguments.items()}
        given: Any = {"progress": False} | own | changes | {"seed": self.seed}
        torch.default_generator.manual_seed(self.seed)  # with which a loader shuffles
        return fit_stream(self.model(), stream, **given)

    def _warm_up(self) -> None:
        """So that no method's time includes the compiling. The run itself reports any fault."""
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            first = self.scenario[0]
            if isinstance(train := first.train, tuple):
                rows: Any = tuple(part[:_WARM_UP_ROWS] for part in train)
            else:
                rows = list(itertools.islice(copy.deepcopy(train), 2))
            self._fit(Task(rows, rows, head=first.head), callback=None, every=None, progress=False)

    def _figures(self, learner: Learner, matrix: np.ndarray) -> dict[str, float]:
        """Over the tasks that were tested at the end."""
        if not (tested := np.flatnonzero(~np.isnan(matrix[-1])).tolist()):
            raise ValueError("no task was tested at the end: give the scenario's tasks test sets")
        errors, name = [], "accuracy"
        for index in tested:
            head = streams.head_of(self.scenario, index, self.arguments.get("task"), learner.model)
            batches = list(learner._clean_batches(self.scenario[index].test, head))
            found = [learner.predict(batch) for batch in batches]
            if hasattr(found[0], "probs"):
                probs, labels = [one.probs for one in found], [batch.y for batch in batches]
                errors.append(expected_calibration_error(probs, labels))
            else:
                name = "R²"
        figures = {name: matrix[-1, tested].mean()}
        losses = (matrix.diagonal() - matrix[-1])[:-1]
        if not np.isnan(losses).all():
            figures["forgetting"] = np.nanmean(losses)
        if errors:
            figures["ECE"] = np.mean(errors)
        if self.unfamiliar is not None:  # against the last of those tasks, and in its domain
            known = np.concatenate([one.ood_score for one in found])
            moved = self.scenario[index].transform(self.unfamiliar)
            unknown = learner.predict(moved, task=head).ood_score
            figures["OOD AUROC"] = ood_auroc(known, unknown)
            figures["flagged"] = np.mean(unknown > _THRESHOLD)
            figures["false alarms"] = np.mean(known > _THRESHOLD)
        return {key: float(value) for key, value in figures.items()}
