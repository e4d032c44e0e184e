"""The heads' torch code, run on the CPU beside their kernels."""

import numpy as np
import pytest

from bayesfly import Learner
from bayesfly.models.heads import on_device
from tests.helpers import blobs, fly

X, Y = blobs(240, classes=4)


def lifetime(head, real, device, batch_size=1, balanced=False, **options):
    """All that a model says while it learns blocks and single rows, grows and merges."""
    y = np.sin(X[:, :2]) if real else np.where(np.arange(240) < 120, Y % 3, Y)
    options |= {"likelihood": "gaussian" if real else None, "batch_size": batch_size, "seed": 0}
    model, other = (fly(head, 2 if real else 3, balanced=balanced).to(device) for _ in range(2))
    learner, said = Learner(model, **options), []

    def ask(rows):
        found = learner.predict(X[rows])
        said.extend([found.mean if real else found.probs, found.epistemic, found.novelty])

    ask(slice(3))
    said.append(learner.fit((X[:120], y[:120])).loss)
    ask(slice(50))
    model.add_classes(0 if real else 1)
    for row in range(120, 130):
        learner.step(X[row], y[row])
        ask(slice(row + 1, row + 2))
    Learner(other, **options).fit((X[:60], y[:60]))
    model.merge(other)
    ask(slice(50))
    return [*said, *(sums.cpu() for sums in model.head.buffers())]


CASES = [
    ("full", False, {}),
    ("full", True, {"N": 50}),
    ("dirichlet", False, {}),
    ("dirichlet", False, {"N": 2}),
    ("dirichlet", False, {"batch_size": 6, "balanced": True, "N": 30}),
]


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("head", "real", "options"), CASES)
def test_torch_and_the_kernels_agree(head, real, options, monkeypatch):
    expected, asked = lifetime(head, real, "cpu", **options), []
    monkeypatch.setattr(on_device, "_STRIPE", 48)
    monkeypatch.setattr(on_device, "holds", lambda sums: asked.append(sums) or True)
    assert_alike(lifetime(head, real, "cpu", **options), expected)
    assert asked
