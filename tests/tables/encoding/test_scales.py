"""Each column has a robust scale of its own."""

import numpy as np
import pytest

from tests.tables.streams import HEADS, classifier, four_blobs

X, Y = four_blobs()


def hostile_tables():
    step, noise = np.arange(len(Y)), np.random.default_rng(2).normal(size=len(Y))
    yield "a sentinel in row 0", np.where(step[:, None] == 0, -9999, X)
    yield "a sentinel in row 5", np.where(step[:, None] == 5, -9999, X)
    yield "a mean that jumps", np.c_[X, noise + 1000 * (step >= 600)]
    yield "a scale that jumps", np.c_[X, noise * np.where(step >= 600, 1000, 1)]
    yield "a timestamp", np.c_[X, 1.7e18 + 6e10 * step]
    yield "exponentials", np.exp(3 * X)


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize(
    ("name", "x"), [*hostile_tables()], ids=lambda v: v if type(v) is str else ""
)
def test_scales_are_robust(head, name, x):
    model = classifier(head, warm_up=512).fit(x[:1300], Y[:1300])
    assert model.score(x[1300:], Y[1300:]) > 0.92


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize("width", [7, 130])
def test_no_columns_unit_matters_to_another(head, width):
    rng, n = np.random.default_rng(0), 1500
    flag, noise = (rng.random(n) < 0.5) * (np.arange(n) >= 600), rng.normal(size=(n, width))
    found = []
    for units in (1, 1024):
        x = np.c_[flag, units * noise]
        model = classifier(head, warm_up=512, kenyon_cells=800).fit(x[:1400], flag[:1400])
        found.append(model.predict_proba(x[1400:]))
    np.testing.assert_array_equal(*found)
    assert np.mean(found[0].argmax(1) == flag[1400:]) > 0.9
