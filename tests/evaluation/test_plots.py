import numpy as np
import pytest
from matplotlib.figure import Figure

from bayesfly import data, evaluation, fit_stream, predict
from tests.helpers import blobs, fly, mlp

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
        "average_accuracy": (({NAME: [result, result]},), {}),
        "learning_curve": (({NAME: result},), {}),
        "uncertainty": (({NAME: known, "other": unknown.epistemic},), {}),
        "roc": ((known, {NAME: unknown}), {}),
        "sigma": (({NAME: tracker},), {}),
        "kenyon_activity": ((model, x, np.array([NAME, "b", "c"])[y]), {}),
        "extremes": (
            (np.random.default_rng(0).random((60, 1, 4, 4)), known),
            {"names": [NAME] * 3},
        ),
        "band": (((x[:, 0] - 1, x[:, 0], x[:, 0] + 1), x[:, 1]), {"x": x[:, 2]}),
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
    assert any("<b>" in text for text in texts) != (
        name in ("reliability", "accuracy_coverage", "band")
    )


def test_the_roc_curve_encloses_the_auroc():
    known, unknown = [1, 2, 2, 3], [2, 3, 5]
    x, y = evaluation.plot_roc(known, unknown).lines[-1].get_data()
    assert -np.trapezoid(y, x) == pytest.approx(evaluation.ood_auroc(known, unknown))


def test_the_roc_curve_is_that_of_the_recommended_score():
    model, (x, y) = mlp(), blobs()
    fit_stream(model, (x, y), seed=0)
    known, unknown = predict(model, x, seed=0), predict(model, 2 * x, seed=0)
    x, y = evaluation.plot_roc(known, unknown, ax=Figure().subplots()).lines[-1].get_data()
    aurocs = [
        evaluation.ood_auroc(getattr(known, kind), getattr(unknown, kind))
        for kind in ("ood_score", "novelty")
    ]
    assert -np.trapezoid(y, x) == pytest.approx(aurocs[0]) != aurocs[1]


def test_a_learning_curve_s_points_stand_for_equally_many_samples(calls):
    (result,), _ = calls["accuracy_matrix"]
    line = evaluation.plot_learning_curve(result, points=50, ax=Figure().subplots()).lines[0]
    np.testing.assert_allclose(np.diff(line.get_xdata(), prepend=0), 120 / 50)
    assert line.get_ydata().mean() == pytest.approx(result.accuracy)


def test_accuracy_has_one_colour_scale():
    ax = evaluation.plot_accuracy_matrix([[0.92, np.nan], [0.93, 0.94]], ax=Figure().subplots())
    assert ax.images[0].get_clim() == (0, 1)


def test_a_run_keeps_its_colour_and_its_tasks_are_marked(calls):
    (result,), _ = calls["accuracy_matrix"]
    (tracker,) = calls["sigma"][0][0].values()
    left, middle, right = Figure().subplots(1, 3)
    evaluation.plot_learning_curve({"first": result, "second": result}, ax=left)
    evaluation.plot_learning_curve({"third": result, "second": result}, ax=middle)
    evaluation.plot_sigma({"second": tracker, "first": tracker}, ax=right)
    first, second, boundary = left.lines
    assert first.get_color() != second.get_color() == middle.lines[1].get_color()
    assert [line.get_color() for line in right.lines] == [second.get_color(), first.get_color()]
    assert boundary.get_xdata() == [60, 60]


@pytest.mark.filterwarnings("error")
def test_long_names_leave_room_for_the_plot():
    names = [f"{'very long name ' * 30}{n}" for n in range(3)]
    result = fit_stream(fly(), data.Scenario(data.Task(blobs(), blobs(), name=n) for n in names))
    for plot, shown in (
        ("accuracy_matrix", result),
        ("learning_curve", dict.fromkeys(names, result)),
    ):
        ax = Figure(figsize=(5.5, 3.8), layout="constrained").subplots()
        getattr(evaluation, f"plot_{plot}")(shown, ax=ax).figure.draw_without_rendering()
        assert min(ax.get_position().size) > 0.35


def test_the_band_is_the_predictions_interval():
    x, _ = blobs()
    model = fit_stream(fly(classes=1), (x, x[:, 0]), likelihood="gaussian").learner.model
    found = predict(model, x)
    ax = evaluation.plot_band(found, x[:, 0], level=0.5, ax=Figure().subplots())
    edge = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(edge), np.unique(found.interval(0.5)))
