import numpy as np
import pytest
from matplotlib.figure import Figure

from bayesfly import data, evaluation, fit_stream, predict
from tests.helpers import blobs, fly

NAME = "_<b>$\\broken{$\nsecond line"  # as a formula this would fail to draw


@pytest.fixture(scope="module")
def calls():
    (x, y), model, tracker = blobs(), fly(), evaluation.SigmaTracker()
    result = fit_stream(
        model, data.Scenario([data.Task((x, y), (x, y), name=NAME)] * 2), callback=tracker
    )
    known, unknown = predict(model, x), predict(model, -x)
    return {
        "accuracy_matrix": ((result,), {}),
        "learning_curve": (({NAME: result},), {}),
        "uncertainty": (({NAME: known, "other": unknown.epistemic},), {}),
        "roc": ((known, {NAME: unknown}), {}),
        "sigma": (({NAME: tracker},), {}),
        "kenyon_activity": ((model, x, np.array([NAME, "b", "c"])[y]), {}),
        "extremes": (
            (np.random.default_rng(0).random((60, 1, 4, 4)), known),
            {"names": [NAME] * 3},
        ),
        "reliability": ((known, y), {}),
        "accuracy_coverage": ((known, known.labels == y), {}),
    }


@pytest.mark.parametrize(
    "name", [name[5:] for name in evaluation.__all__ if name.startswith("plot_")]
)
def test_plots_return_their_axes_and_keep_text_as_text(calls, name):
    ax, (arguments, options) = Figure().subplots(), calls[name]
    assert getattr(evaluation, f"plot_{name}")(*arguments, ax=ax, **options) is ax
    ax.figure.draw_without_rendering()
    texts = [text.get_text() for text in ax.findobj(lambda artist: hasattr(artist, "get_text"))]
    assert ax.has_data()
    assert any("<b>" in text for text in texts) != (name in ("reliability", "accuracy_coverage"))


def test_the_roc_curve_encloses_the_auroc():
    known, unknown = [1, 2, 2, 3], [2, 3, 5]
    x, y = evaluation.plot_roc(known, unknown).lines[-1].get_data()
    assert -np.trapezoid(y, x) == pytest.approx(evaluation.ood_auroc(known, unknown))
