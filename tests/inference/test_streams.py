import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bayesfly import Learner, data, fit_stream, models, predict
from tests.helpers import assert_same, blobs, fly, mlp, weights

X = np.random.default_rng(0).integers(0, 4, (24, 16)).astype(np.float32)
Y = np.arange(24) % 3


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def dense():
    return mlp((16, 6, 3))


def generic():
    torch.manual_seed(0)
    return nn.Sequential(nn.ReLU(inplace=True), models.BayesianLinear(16, 3), nn.Tanh())


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(models.BayesianConv2d(1, 2, 3), nn.Flatten(), models.BayesianLinear(8, 3))


FORMS = {
    "torch": lambda: (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
    "float64": lambda: (X.astype(float), Y.astype(float)),
    "half": lambda: (torch.tensor(X).bfloat16(), Y.astype(np.float16)),
    "uint8": lambda: (X.astype(np.uint8), Y.astype(np.uint8)),
    "big-endian": lambda: (X.astype(">f4"), Y.astype(">i4")),
    "read-only": lambda: (read_only(X), read_only(Y)),
    "strided": lambda: (np.asfortranarray(X), np.repeat(Y, 2)[::2]),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "list of arrays": lambda: (list(X), list(Y)),
    "frames": lambda: (pd.DataFrame(X, index=range(24, 0, -1)), pd.Series(Y)),
    "nullable frames": lambda: (pd.DataFrame(X).convert_dtypes(), pd.Series(Y, dtype="Int64")),
    "one-hot": lambda: (X, np.eye(3, dtype=bool)[Y]),
    "one-hot samples": lambda: zip(X, np.eye(3)[Y], strict=True),
    "images": lambda: (X.reshape(24, 4, 4), Y),
    "channels": lambda: (X.reshape(24, 1, 4, 4), Y[:, None]),
    "samples": lambda: zip(X, Y, strict=True),
    "listed samples": lambda: [(x.tolist(), int(y)) for x, y in zip(X, Y, strict=True)],
    "image samples": lambda: zip(X.reshape(24, 1, 4, 4), Y, strict=True),
    "batches": lambda: ((X[i : i + 5], Y[i : i + 5]) for i in range(0, 24, 5)),
    "data set": lambda: TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "loader": lambda: DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=5),
}


@pytest.mark.parametrize("build", [dense, generic, convolutional])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_model(form, build):
    expected, found = build(), build()
    fit_stream(expected, (X, Y), batch_size=5, samples=2, seed=0)
    assert fit_stream(found, FORMS[form](), batch_size=5, samples=2, seed=0).steps == 5
    assert_same(found, expected)


def test_the_callers_arrays_are_unchanged():
    x = X - 2
    predict(fit_stream(generic(), (x, Y)).learner.model, x)
    np.testing.assert_array_equal(x, X - 2)


@given(
    st.lists(st.integers(1, 29), max_size=5, unique=True),
    st.sampled_from([1, 2]),
    st.sampled_from(["fused", "autograd"]),
)
def test_any_cut_gives_the_same_bits(cuts, batch, engine):
    x, y = blobs(30 * batch)
    whole, cut = (Learner(mlp(), N=3000, seed=2, engine=engine, batch_size=batch) for _ in range(2))
    whole.fit((x, y))
    for rows in np.split(np.arange(len(y)), batch * np.array(sorted(cuts), dtype=int)):
        cut.fit((x[rows], y[rows]))
        cut.predict(x)
    assert_same(whole.model, cut.model)


def test_the_next_item_is_pulled_only_after_the_last_is_learned(engine):
    learner, seen, buffer = Learner(dense(), engine=engine, seed=0), [], np.empty(16)

    def live():
        for x, y in zip(X[:6], Y, strict=False):
            seen.append(learner.steps)
            buffer[:] = x
            yield buffer, y

    learner.fit(live(), batch_size=2)
    assert seen == [0, 0, 1, 1, 2, 2]
    expected = fit_stream(dense(), (X[:6], Y[:6]), batch_size=2, engine=engine, seed=0)
    assert_same(learner.model, expected.learner.model)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "an infinity"), (1e30, "1.*limit")]
)
def test_a_bad_value_is_named_and_what_came_before_is_kept(value, word, live):
    x, y = blobs(600)
    bad = x.copy()
    bad[499, 3] = value
    learner, expected = Learner(mlp(), seed=0), Learner(mlp(), seed=0)
    with pytest.raises(ValueError, match=f"sample 500 \\(index 499\\) has {word}") as caught:
        learner.fit(zip(bad, y, strict=True) if live else (bad, y))
    assert "feature 3" in str(caught.value) and learner.steps == learner.position == 499
    learner.fit((bad, y), start=500)
    expected.fit((np.delete(x, 499, 0), np.delete(y, 499)))
    assert_same(learner.model, expected.model)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:, :15], Y, "takes 16 features.*15"),
        (X, -Y, "negative"),
        (X, Y / 2, "fractional"),
        (X, Y + 1, "label 3.*out of range"),
        (X, Y * np.nan, "missing"),
        (X, Y.astype(str), "not a class number"),
        (X, np.eye(4)[Y], "one class number a sample, or 3 probabilities"),
        (X, Y[:-1], "differ in length"),
        (X[:0], Y[:0], "empty"),
        (X * 1j, Y, "real numbers"),
        ([[0] * 16, [0] * 15], [0, 1], "rectangular"),
        (pd.DataFrame(X).astype(object).replace({3: "n/a"}), Y, "'n/a', which is not a number"),
        (np.ma.masked_equal(X, 3), Y, "NaN"),
    ],
)
def test_a_bad_batch_names_its_cause_and_changes_nothing(x, y, message, engine):
    learner = Learner(dense(), engine=engine)
    before = weights(learner.model)
    for attempt in (lambda: learner.fit((x, y), batch_size=24), lambda: learner.step(x, y)):
        with pytest.raises(ValueError, match=message):
            attempt()
    assert_same(learner.model, before)


@pytest.mark.parametrize(
    ("stream", "options", "message"),
    [
        (iter([]), {}, "empty"),
        ([X, Y], {}, "go in a tuple"),
        (X, {}, "must be a tuple"),
        (data.Dataset((X, Y), (X, Y)), {}, r"\.train"),
        (iter([(X, Y)]), {"epochs": 2}, "read again"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"task": 0}, "not a MultiHead"),
        ((X, Y), {"every": 5}, "callback"),
    ],
)
def test_a_bad_call_is_explained(stream, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_stream(dense(), stream, **options)


def test_any_module_names_a_wrong_feature_count():
    with pytest.raises(ValueError, match=r"features have the shape \(15,\)"):
        fit_stream(generic(), (X[:, :15], Y))


def test_skip_counts_bad_batches_and_goes_on(engine):
    x, y = X.copy(), Y.copy()
    x[5, 0], y[22] = np.nan, 9
    good = np.r_[0:4, 8:20]
    expected = fit_stream(dense(), (X[good], Y[good]), batch_size=4, seed=0, engine=engine)
    items = [*((x[i : i + 4], y[i : i + 4]) for i in range(0, 24, 4)), (X[:4, :3], Y[:4]), None]
    for stream, skipped in (((x, y), 2), (items, 4)):
        found = fit_stream(dense(), stream, batch_size=4, seed=0, engine=engine, on_bad="skip")
        assert (found.skipped, found.samples) == (skipped, 16)
        assert_same(found.learner.model, expected.learner.model)


def test_an_overflow_inside_the_model_changes_nothing(engine):
    learner = Learner(dense(), engine=engine)
    learner.fit((np.tile(X, (11, 1)), np.tile(Y, 11)), batch_size=24)
    learner.model[0].posterior.weight.mu.data *= 1e10
    before = weights(learner.model)
    with pytest.raises(ValueError, match="overflow"):
        learner.step(X[0] * 1e14, 0)
    assert_same(learner.model, before)


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=[f"c{i}" for i in range(16)])
    backwards, (straight, mixed) = frame.iloc[:, ::-1], (Learner(dense(), seed=0) for _ in range(2))
    straight.fit((frame, Y))
    mixed.fit((frame[:10], Y[:10]))
    mixed.step(backwards.iloc[10], Y[10])
    mixed.step(backwards.iloc[11].to_dict(), Y[11])
    mixed.fit((backwards[12:], Y[12:]))
    assert_same(straight.model, mixed.model)
    np.testing.assert_array_equal(mixed.predict(backwards).probs, mixed.predict(X).probs)
    with pytest.raises(ValueError, match=r"missing \['c3'\], unexpected \['x'\]"):
        mixed.predict(frame.rename(columns={"c3": "x"}))


@pytest.mark.parametrize("factor", [255, 1e-4, np.array([1, 1, 1e-6, 1e-6, 1])])
def test_a_bad_scale_is_named_for_a_module_of_your_own(factor):
    x, y = blobs()
    with pytest.warns(UserWarning, match="scale"):
        fit_stream(models.bayesianize(nn.Linear(5, 3)), (x * factor, y))


def test_ordinary_scales_are_not_warned_of(mnist):
    x, y = mnist.train
    pixels = (x - x.min()) / np.ptp(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows in (x, pixels, pixels - pixels.mean(0)):
            assert fit_stream(models.BayesianMLP([784, 50, 10]), (rows, y)).accuracy > 0.75
        assert (
            fit_stream(models.FlyModel(784, 10, kenyon_cells=5000), (255 * pixels, y)).accuracy
            > 0.7
        )


@pytest.mark.parametrize("build", [lambda: mlp(bias=False), lambda: fly(offset=False)])
def test_an_all_zero_input_is_harmless(build, engine):
    model = build()
    fit_stream(model, (np.zeros((3, 5)), [0, 1, 2]), engine=engine)
    assert all(tensor.isfinite().all() for tensor in model.parameters())
    assert np.isfinite(predict(model, np.zeros(5)).epistemic).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_refused(dtype):
    with pytest.raises(ValueError, match="Half precision"):
        Learner(mlp().to(dtype))
