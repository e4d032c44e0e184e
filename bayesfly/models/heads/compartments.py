"""Several mean-field readouts of one code, each with its own memory window."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.models.heads.base import Head
from bayesfly.models.heads.calibration import CalibratedHead
from bayesfly.models.heads.mean_field import MBONHead

MAX_COMPARTMENTS = 64
SHORTEST_WINDOW = 30
# Later compartments start with this many times the first one's deviation. A step grows with
# sigma^2, so they follow a change within a few samples, and the first supplies the steady view.
BOLDNESS = 32
DISCOUNT = 0.997  # what a compartment's count of hits keeps at each sample
SHARPNESS = 0.3  # the log-odds of weight that one hit is worth


class CompartmentHead(CalibratedHead):
    """Readouts with windows from N down to 30 steps, mixed by how often each was right lately.

    Each learns alone, so the mixture does about as well as the window that suits the stream.

    Attributes:
        readouts: The `MBONHead` of each compartment, the longest window first.
    """

    hits: Tensor

    def __init__(self, kenyon_cells: int, n_classes: int, compartments: int, sigma: float) -> None:
        super().__init__(kenyon_cells, n_classes)
        count = checks.count("compartments", compartments, 2, MAX_COMPARTMENTS)
        sigmas = [sigma] + [BOLDNESS * sigma] * (count - 1)
        self.readouts: list[MBONHead] = nn.ModuleList(  # type: ignore[assignment]
            MBONHead(kenyon_cells, n_classes, sigma=own) for own in sigmas
        )
        self.register_buffer("hits", torch.zeros(count))
        self._start_calibration()

    def options(self) -> dict[str, Any]:
        first = self.readouts[0]  # a plain layer after to_deterministic
        prior = first.options() if isinstance(first, Head) else {"sigma": 1.0}
        return {"compartments": len(self.readouts), **prior}

    @classmethod
    def _stored_numbers(cls, kenyon_cells: int, n_classes: int, **options: Any) -> int:
        return kenyon_cells * n_classes * checks.count("compartments", options["compartments"])

    def layers(self) -> list[nn.Module]:
        return list(self.readouts)

    @property
    def weights(self) -> np.ndarray:
        """Each compartment's present share of the prediction."""
        return (SHARPNESS * self.hits.cpu().double()).softmax(0).numpy(force=True)

    def windows(self, longest: float) -> list[float]:
        """Each compartment's window, in equal ratios. Below an endless one they start from 1e6."""
        top, below = longest if math.isfinite(longest) else 1e6, len(self.readouts) - 1
        ratio = min(SHORTEST_WINDOW, top / 2) / top
        ladder = (top * ratio ** (n / below) for n in range(1, below + 1))
        return [longest, *(float(f"{window:.10g}") for window in ladder)]  # 30, not 29.999...

    def add_classes(self, n: int) -> None:
        for readout in self.readouts:
            readout.add_classes(n)
        self.out_features += n
        self._widen_calibration()

    def mix(self, probs: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
        from bayesfly.kernels.heads import corrections

        scores, hits = np.zeros((steps, 2)), self.hits.numpy(force=True)
        mixture = np.zeros(probs.shape[1:])
        corrections.mix_compartments(probs, y, hits, SHARPNESS, DISCOUNT, scores, mixture)
        self.hits.copy_(torch.from_numpy(hits))
        self.observe(mixture.astype(np.float32), y)
        return scores

    def forward(self, code: Tensor) -> Tensor:
        """The mixture's log-probabilities, (n, classes)."""
        parts = torch.stack([readout(code).log_softmax(-1) for readout in self.readouts], dim=-1)
        return (parts + (SHARPNESS * self.hits).log_softmax(0)).logsumexp(-1)
