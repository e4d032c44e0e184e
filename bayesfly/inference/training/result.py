"""What a fit returns: its scores, in a history of bounded size."""

import html
import math
from typing import Generic, Protocol, TypeVar

import numpy as np

from bayesfly.inference.backends.binding import window_rows
from bayesfly.inference.rules.base import Rule

MAX_BINS = 1024


class History:
    """Loss and accuracy of the predictions made before learning, in bins of equally many steps.

    When the bins run out, neighbours are merged. Every property has one entry a bin.
    """

    def __init__(self) -> None:
        self._sums = np.zeros((MAX_BINS, 4))  # steps, samples, loss, hits
        self._width = 1
        self._steps = 0

    def add(self, scores: np.ndarray, batch: int) -> None:
        """Append steps of ``batch`` samples, given the summed loss and hits of each."""
        while self._steps + len(scores) > MAX_BINS * self._width:
            merged = self._sums.reshape(-1, 2, 4).sum(axis=1)
            self._sums = np.concatenate([merged, np.zeros_like(merged)])
            self._width *= 2
        if len(scores) == 1:
            loss, hits = scores.tolist()[0]
            sums = self._sums[self._steps // self._width].data  # a memoryview is quicker to index
            for column, value in enumerate((1, batch, loss, hits)):
                sums[column] += value
        else:
            bins = np.arange(self._steps, self._steps + len(scores)) // self._width
            counts = np.broadcast_to((1, batch), scores.shape)
            np.add.at(self._sums, bins, np.hstack([counts, scores]))
        self._steps += len(scores)

    def __len__(self) -> int:
        return -(-self._steps // self._width)

    @property
    def step(self) -> np.ndarray:
        """Steps taken by the end of each bin."""
        return self._column(0).cumsum().astype(np.int64)

    @property
    def samples(self) -> np.ndarray:
        """Samples in each bin."""
        return self._column(1).astype(np.int64)

    @property
    def loss(self) -> np.ndarray:
        """Mean negative log-likelihood, in nats."""
        return self._column(2) / self._column(1)

    @property
    def accuracy(self) -> np.ndarray:
        """Fraction of samples classified correctly. NaN in regression."""
        return self._column(3) / self._column(1)

    def _column(self, index: int) -> np.ndarray:
        return self._sums[: len(self), index]


class _HasRule(Protocol):
    @property
    def rule(self) -> Rule: ...


LearnerT = TypeVar("LearnerT", bound=_HasRule)


class FitResult(Generic[LearnerT]):
    """The outcome of one call of ``fit`` or ``fit_stream``.

    Attributes:
        learner: The learner, with which training can go on.
        engine: ``"fused"`` or ``"autograd"``: the one that ran, or that ran most of the samples.
        steps: Updates made in this call.
        samples: Samples learned from in this call.
        skipped: Batches passed over under ``on_bad="skip"``.
        unlabelled: Samples whose labels were not asked for, under a ``budget``. The scores leave
            them out, and so are those of the hardest rows.
        seconds: Time taken, evaluation and callbacks included.
        history: Predict-then-learn loss and accuracy, in at most 1,024 bins.
        task_names: The names of a scenario's tasks, as far as it has run.
        task_ends: The samples learned from by the end of each of those tasks.
        online_accuracy: The mean predict-then-learn accuracy on each of those tasks.
    """

    def __init__(self, learner: LearnerT, engine: str = "none") -> None:
        self.learner, self.engine, self.history = learner, engine, History()
        self.steps = self.samples = self.skipped = self.unlabelled = 0
        self.seconds = 0.0
        self.task_names: list[str] = []
        self.task_ends: list[int] = []
        self.online_accuracy: list[float] = []
        self._tested: dict[tuple[int, int], float] = {}

    @property
    def accuracy_matrix(self) -> np.ndarray | None:
        """Entry [t, i] is the test accuracy on task i after task t, or NaN if it was not tested.

        In regression it is R^2. None unless the stream was a scenario.
        """
        if not self.task_names:
            return None
        matrix = np.full((len(self.task_names),) * 2, np.nan)
        for place, accuracy in self._tested.items():
            matrix[place] = accuracy
        return matrix

    @property
    def accuracy(self) -> float:
        """Predict-then-learn accuracy over the whole call."""
        return self._mean(self.history.accuracy)

    @property
    def loss(self) -> float:
        """Predict-then-learn negative log-likelihood over the whole call, in nats a sample."""
        return self._mean(self.history.loss)

    @property
    def window_samples(self) -> float:
        """The memory window in samples. ``N`` counts steps, so this grows with the batch size."""
        return window_rows(self.learner.rule, self.samples / self.steps if self.steps else 1)

    def records(self) -> list[dict[str, float]]:
        """The history as one dict a bin, for ``pandas.DataFrame(result.records())``."""
        names = ("step", "samples", "loss", "accuracy")
        columns = [getattr(self.history, name).tolist() for name in names]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _mean(self, values: np.ndarray, last: int = 0) -> float:
        weights = self.history.samples[-last:]
        return float(np.average(values[-last:], weights=weights)) if len(weights) else math.nan

    def _lines(self) -> dict[str, str]:
        rule, recent = self.learner.rule, max(1, len(self.history) // 10)
        lines = {"rule": f"{rule.name}, on the {self.engine} engine"}
        lines["learned"] = f"{self.samples:,} samples in {self.steps:,} steps, {self.seconds:.1f} s"
        if self.skipped:
            lines["skipped"] = f"{self.skipped:,} bad batches"
        if self.unlabelled:
            lines["unlabelled"] = f"{self.unlabelled:,} samples, which the online scores leave out"
        if math.isfinite(rule.window) and self.steps:
            steps = self.window_samples * self.steps / self.samples
            lines["window"] = f"{steps:,.0f} steps, or {self.window_samples:,.0f} samples"
        for name, style in (("loss", ".3f"), ("accuracy", ".1%")):
            overall, latest = getattr(self, name), self._mean(getattr(self.history, name), recent)
            if not math.isnan(overall):
                lines[f"online {name}"] = (
                    f"{overall:{style}}, and {latest:{style}} in the last tenth"
                )
        last = len(self.task_names) - 1
        final = [accuracy for (after, _), accuracy in self._tested.items() if after == last]
        if final:
            lines["tasks"] = f"{last + 1}, ending with {self.task_names[-1]}"
            lines["test score"] = f"{np.mean(final):.1%} on the last {len(final)}"
        return lines

    def __repr__(self) -> str:
        return "\n".join(["FitResult", *(f"  {k:<16}{v}" for k, v in self._lines().items())])

    def _repr_html_(self) -> str:
        left = ' style="text-align: left"'
        rows = (
            f"<tr><th{left}>{name}</th><td{left}>{as_html(value)}</td></tr>"
            for name, value in self._lines().items()
        )
        return f"<table><caption>FitResult</caption>{''.join(rows)}</table>"


def as_html(value: str) -> str:
    """Escape HTML, and isolate each dollar sign so that notebooks find no formula between two."""
    return html.escape(value).replace("$", "<span>$</span>")
