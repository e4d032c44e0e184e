"""Generated streams, with test rows like those that a model should still know at their end."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CLASSES, LATENT, TEST_ROWS = 4, 4, 1000
WIDTHS = {"narrow": 6, "wide": 80}
CLASS_SCENARIOS = ("shuffled", "in-turn", "imbalanced", "new-inputs", "new-labels")
REGRESSION_SCENARIOS = ("shuffled", "new-inputs", "noisier")
# Each takes standard columns, or a standard target as one column.
SCALES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "standard": lambda x: x,
    "offset": lambda x: 0.3 * x + 4,
    "pixels": lambda x: 40 * x + 128,
    "tiny": lambda x: 1e-4 * x,
    "units": lambda x: (x + 2) * np.geomspace(1e4, 1e-2, x.shape[1]),
}
_REGIMES = 3


class Problem(NamedTuple):
    """Training rows, test rows, rows far from both, and the best answers on the test rows."""

    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray
    far_x: np.ndarray
    best: np.ndarray


class Stream(NamedTuple):
    """Inputs are a few latent numbers, mixed into many columns. The target follows those."""

    regression: bool
    width: int = WIDTHS["narrow"]
    scenario: str = "shuffled"
    scale: str = "standard"

    def problem(self, seed: int, rows: int) -> Problem:
        rng = np.random.default_rng(seed)
        regime = np.minimum(np.arange(rows + TEST_ROWS) * _REGIMES // rows, _REGIMES - 1)
        draw = self._numbers if self.regression else self._classes
        latent, y, best = draw(rng, regime)
        if self.scenario == "in-turn":
            order = np.argsort(y[:rows], kind="stable")
            latent[:rows], y[:rows] = latent[order], y[order]
        mixing = np.linalg.qr(rng.standard_normal((self.width, LATENT)))[0].T
        x = latent @ mixing * np.sqrt(self.width / LATENT) / latent.std()
        x += 0.3 * rng.standard_normal(x.shape)
        if self.scenario == "new-inputs":
            x += 1.5 * rng.standard_normal((_REGIMES, self.width))[regime]
        far = x[rows:] + 6 * rng.standard_normal(x[rows:].shape)
        scale = SCALES[self.scale]
        if self.regression:
            y, best = (scale(part[:, None])[:, 0] for part in (y, best))
        return Problem(
            scale(x[:rows]), y[:rows], scale(x[rows:]), y[rows:], scale(far), best[rows:]
        )

    def _classes(self, rng: np.random.Generator, regime: np.ndarray) -> tuple[np.ndarray, ...]:
        shares = 0.35 ** (np.arange(CLASSES) * (self.scenario == "imbalanced"))
        y = rng.choice(CLASSES, len(regime), p=shares / shares.sum())
        latent = 2.2 * np.eye(LATENT)[y] + rng.standard_normal((len(y), LATENT))
        best = (2.2 * latent + np.log(shares)).argmax(1)
        turn = regime * (self.scenario == "new-labels")
        return latent - 2.2 / CLASSES, (y + turn) % CLASSES, (best + turn) % CLASSES

    def _numbers(self, rng: np.random.Generator, regime: np.ndarray) -> tuple[np.ndarray, ...]:
        latent = rng.standard_normal((len(regime), LATENT))
        best = 0.8 * latent[:, 0] + 0.5 * np.tanh(2 * latent[:, 1])
        noise = 0.3 * (1 + regime * (self.scenario == "noisier"))
        return latent, best + noise * rng.standard_normal(len(best)), best
