"""Both estimators on a live stream: one row at a time, with threads, restarts and River."""

import copy
import gc
import itertools
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, ModuleType

import joblib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from river import checks, evaluate, metrics, preprocessing

import bayesfly
from bayesfly.inference.backends.closed_form import ClosedFormBackend
from bayesfly.models import FlyModel, codes
from bayesfly.ood.detector import InputSketch
from bayesfly.tables.pipeline import Pipeline
from tests.helpers import assert_same
from tests.tables.streams import HEADS, answers, classifier, four_blobs, regressor, shop

FRAME, AMOUNT = shop()
X, Y = four_blobs()
DICTS = [dict(enumerate(row)) for row in X.tolist()]
MAKERS = {
    head: (lambda head=head: classifier(head), np.digitize(AMOUNT, [90, 130])) for head in HEADS
}
MAKERS |= {f"{head} regressor": (lambda head=head: regressor(head), AMOUNT) for head in HEADS[:2]}
MAKERS["adaptive"] = lambda: classifier(delay=0), MAKERS["adaptive"][1]
MAKERS["adaptive regressor"] = lambda: regressor(delay=0), AMOUNT
MAKERS["late"] = lambda: classifier(delay=7), AMOUNT > 120
MAKERS["late regressor"] = lambda: regressor(delay=7), AMOUNT
every_estimator = pytest.mark.parametrize(("make", "y"), MAKERS.values(), ids=MAKERS)


@every_estimator
def test_cuts_dicts_copies_and_checkpoints_change_nothing(make, y, tmp_path):
    whole, cut = make().fit(FRAME, y), make()
    assert cut.predict_one({"price": 1}) is None and not cut.drift_detected
    for start, stop in [(0, 0), (0, 1), (1, 20), (20, 50), (50, 50), (50, 90)]:
        cut.partial_fit(FRAME[start:stop], y[start:stop])
        if stop:
            cut.save(tmp_path / "file")
            cut = pickle.loads(pickle.dumps(copy.deepcopy(bayesfly.load(tmp_path / "file"))))
    joblib.dump(cut, tmp_path / "mapped")
    cut = joblib.load(tmp_path / "mapped", mmap_mode="r")
    for row, target in zip(FRAME[90:].to_dict("records"), y[90:].tolist(), strict=True):
        cut.predict_one(row)
        cut.learn_one(row, target)
    np.testing.assert_array_equal(answers(cut, FRAME), answers(whole, FRAME))
    np.testing.assert_allclose(cut.ood_score(FRAME), whole.ood_score(FRAME), atol=1e-6)
    assert cut.n_samples_seen_ == cut.learner_.steps == len(y)


@pytest.mark.parametrize("head", ["mean-field", "dirichlet", "full"])
@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize("categories", [False, True])
def test_single_events_match_a_block_and_are_read_as_single_rows(
    head, categories, in_turn, monkeypatch
):
    frame, y = FRAME if categories else FRAME.select_dtypes("number"), MAKERS["mean-field"][1]
    order = np.argsort(y, kind="stable") if in_turn else np.arange(len(y))
    frame, y = frame.iloc[order], y[order]
    whole, single = classifier(head).partial_fit(frame, y), classifier(head)
    taken, learn = [], Pipeline.learn_one
    monkeypatch.setattr(
        Pipeline, "learn_one", lambda *given: taken.append(learn(*given)) or taken[-1]
    )
    for row, label in zip(frame.to_dict("records"), y.tolist(), strict=True):
        single.predict_one(row)
        single.learn_one(row, label)
    assert sum(hit is not None for hit in taken) > len(y) / 2
    np.testing.assert_equal(single.online_accuracy_, whole.online_accuracy_)
    np.testing.assert_array_equal(single.predict_proba(frame), whole.predict_proba(frame))
    np.testing.assert_allclose(single.ood_score(frame), whole.ood_score(frame), atol=1e-6)


@every_estimator
def test_a_plain_prediction_equals_the_scored_one_and_leaves_the_sketch_alone(make, y, monkeypatch):
    model = make().fit(FRAME, y)
    pipeline, name = model._stream.pipeline, "mean" if y.dtype.kind == "f" else "probs"
    events = next(pipeline.encoder.blocks(FRAME[:50]))
    expected = getattr(pipeline.predict(events, 10, scored=True), name)
    monkeypatch.setattr(InputSketch, "measure", None)
    np.testing.assert_array_equal(getattr(pipeline.predict(events, 10, False), name), expected)
    assert len(model.predict(FRAME[:5])) == 5


@pytest.mark.parametrize("delay", [0, 5])
@pytest.mark.parametrize("make", [classifier, regressor])
def test_dicts_of_numbers_give_the_arrays_numbers(make, delay):
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 3], 300)
    by_dict, by_array = (
        make(delay=delay),
        make(delay=delay).fit(X[:300], Y[:300], sample_weight=weights),
    )
    for at in range(300):
        by_dict.predict_one(DICTS[at + at % 2])  # the same row, or another
        by_dict.learn_one(DICTS[at], int(Y[at]), weights[at])
    assert_same(by_dict.learner_.model, by_array.learner_.model)
    assert by_dict.predict_one(DICTS[400]) == by_array.predict(X[400:401])[0]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.sampled_from(["mixed", "binary"]), st.integers(0, 3), st.booleans())
def test_the_dense_encoder_is_the_expansion_even_with_ties(width, weights, added, offset):
    model = FlyModel(width, 2, head="adaptive", weights=weights, offset=offset, seed=width)
    x = np.random.default_rng(0).integers(-2, 3, (6, width + added)).astype(np.float32)
    x[:3, width:] = 0
    before = model.expansion(torch.tensor(x[:3, :width]))
    model.expansion._add_inputs(added, seed=0)
    assert torch.equal(model.expansion(torch.tensor(x[:3])), before)
    expected = model.expansion.encode(torch.tensor(x))
    encoder = codes.encoder_for(model.expansion)
    cells, values = np.zeros((6, 60), np.int32), np.zeros((6, 60), np.float32)
    encoder.bound_to(x, cells, values)()
    assert encoder._dense is not None
    np.testing.assert_array_equal(cells, expected[0])
    np.testing.assert_allclose(values, expected[1], atol=1e-7)


@pytest.mark.parametrize("head", HEADS[:3])
def test_weights_shift_the_odds_and_zero_drops_a_row(head):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1000, 1)), rng.integers(2, size=1000)
    heavy = classifier(head).fit(x, y, sample_weight=1 + 3 * y)
    assert heavy.predict_proba(x)[:, 1].mean() > 0.7
    dropped = classifier(head).fit(X[:99], Y[:99], sample_weight=Y[:99] != 2)
    kept = classifier(head).fit(X[:99][Y[:99] != 2], Y[:99][Y[:99] != 2])
    np.testing.assert_array_equal(dropped.predict_proba(X[:9]), kept.predict_proba(X[:9]))
    with pytest.raises(ValueError, match="index 1.*sample_weight -1"):
        kept.partial_fit(X[:2], Y[:2], sample_weight=[1, -1])


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize("make", [classifier, regressor])
def test_a_flip_sounds_the_alarm_and_a_steady_stream_does_not(make, head):
    model = make(head).fit(X[:1300], Y[:1300] % 2)
    assert not model.drift_detected
    alarms = []
    for at in range(1300, 1400):
        model.learn_one(DICTS[at], 1 - int(Y[at]) % 2)
        alarms.append(model.drift_detected)
    assert 1 <= sum(alarms) <= 2


@pytest.mark.parametrize("head", HEADS[:2])
def test_the_ood_score_marks_far_rows_and_new_categories(head):
    rows = [row | {"kind": "ab"[at % 2]} for at, row in enumerate(DICTS)]
    for known in (DICTS, rows):
        model = classifier(head).fit(known[:1000], Y[:1000])
        assert np.mean(model.ood_score(known[1000:]) > 0.95) < 0.12
        assert np.mean(model.ood_score([row | {0: 40, 1: -40} for row in known[:50]]) > 0.95) > 0.9
    assert model.ood_score([rows[0] | {"kind": "c"}])[0] > 0.99


@pytest.mark.parametrize("head", HEADS[:2])
def test_a_parameter_that_is_set_too_late_says_so(head):
    model = classifier(head).fit(X[:50], Y[:50]).set_params(N=10)
    with pytest.warns(UserWarning, match="N cannot change"):
        model.partial_fit(X[:1], Y[:1])
    model.learn_one(DICTS[0], Y[0])
    model.N = 20
    with pytest.warns(UserWarning, match="N cannot change"):
        model.learn_one(DICTS[0], Y[0])
    assert model.set_params(N=10).fit(X[:5], Y[:5]).learner_.rule.window == 10


@pytest.mark.parametrize("head", HEADS[:2])
def test_threads_see_only_the_states_between_steps(head):
    serial, shared, states, seen = classifier(head), classifier(head), [{}], []
    for at in range(150):
        serial.learn_one(DICTS[at], Y[at])
        states.append(serial.predict_proba_one(DICTS[-1]))
    done = threading.Event()

    def ask(of):
        while not done.is_set():
            seen.append(of(shared).predict_proba_one(DICTS[-1]))

    threads = [threading.Thread(target=ask, args=[of]) for of in (lambda m: m, copy.deepcopy)]
    for thread in threads:
        thread.start()
    for at in range(150):
        shared.learn_one(DICTS[at], Y[at])
        while at % 50 == 0 and len(seen) <= at // 50:
            done.wait(0.001)
    done.set()
    for thread in threads:
        thread.join()
    assert seen and all(any(found == pytest.approx(s, abs=1e-5) for s in states) for found in seen)


def test_a_signal_handler_saves_a_state_that_resumes(tmp_path, monkeypatch):
    model = classifier(delay=0).fit(X[:10], Y[:10])
    expected, note = classifier(delay=0).fit(X, Y).predict_proba(X[:5]), ClosedFormBackend.learn

    def interrupted(*arguments):  # the head has learned a block, and the counters have not
        note(*arguments)
        if not (tmp_path / "file").exists():
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ClosedFormBackend, "learn", interrupted)
    before = signal.signal(signal.SIGTERM, lambda *_: model.save(tmp_path / "file"))
    try:
        model.partial_fit(X[10:], Y[10:])
    finally:
        signal.signal(signal.SIGTERM, before)
    resumed = bayesfly.load(tmp_path / "file")
    at = resumed.n_samples_seen_
    assert 10 < at == resumed.learner_.steps < len(Y)
    np.testing.assert_array_equal(
        resumed.partial_fit(X[at:], Y[at:]).predict_proba(X[:5]), expected
    )


def test_ctrl_c_anywhere_in_a_single_prediction_leaves_no_trace():
    rows = [
        {"a": float(a), "b": float(b), "kind": "xy"[at % 2]} for at, (a, b) in enumerate(X[:, :2])
    ]
    model = classifier().fit(rows[:100], Y[:100])
    expected = [model.predict_proba_one(row) for row in rows[100:102]]

    def interrupted_after(lines):
        def trace(frame, event, argument):
            nonlocal lines
            lines -= event == "line" and "/tables/" in frame.f_code.co_filename
            if lines < 0:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            model.predict_one(rows[101])
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    with ThreadPoolExecutor(1) as other_thread:
        for lines, again in itertools.product(range(400), (0, 1)):
            model.predict_one(rows[100])
            if not interrupted_after(lines):
                break
            answer = other_thread.submit(model.predict_proba_one, rows[100 + again])
            assert answer.result(timeout=10) == expected[again]
    assert 20 < lines < 399


def test_two_callers_that_add_columns_take_turns():
    model = classifier().fit([{"a": 1.0}], [0])

    def learn(name):
        model.partial_fit([{"a": 1.0, f"{name}{at // 20}": at} for at in range(200)], Y[:200])

    threads = [threading.Thread(target=learn, args=[name]) for name in "bc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert model.n_samples_seen_ == 401
    assert model.n_features_in_ == model.learner_.model.expansion.in_features == 21


def test_what_is_kept_is_bounded():
    model, sizes = classifier(delay=20, categorical=[1]), []
    for start in (0, 17_000, 19_000):
        names = np.arange(start, start + (2000 if start else 17_000))
        sizes.append(len(pickle.dumps(model.partial_fit(np.c_[names % 7, names], names % 2))))
    assert sizes[-1] < 1.001 * sizes[0]


@pytest.mark.parametrize("make", [classifier, regressor])
def test_rivers_own_checks_pass(make):
    checks.check_estimator(make().to_river())


@every_estimator
def test_a_walk_that_measures_memory_stays_out_of_the_compiler(make, y):
    model = make()
    for row, target in zip(DICTS[:100], y, strict=False):
        model.predict_one(row)
        model.learn_one(row, target)
    found, pending = {}, [model]
    while pending:
        part = pending.pop()
        if id(part) not in found and not issubclass(type(part), type | ModuleType | FunctionType):
            found[id(part)] = part
            pending += gc.get_referents(part)
    packages = {type(part).__module__.partition(".")[0] for part in found.values()}
    assert "torch" in packages and not packages & {"numba", "llvmlite"}


def test_river_pipelines_with_late_labels_get_the_right_names():
    names = np.array(["mid", "low", "high", "none"])[Y[:500]]
    adapter = classifier(delay=10).to_river()
    pipeline = preprocessing.StandardScaler() | adapter
    stream = list(zip(DICTS, names.tolist(), strict=False))
    assert (
        evaluate.progressive_val_score(stream, pipeline, metrics.Accuracy(), delay=10).get() > 0.9
    )
    assert adapter.estimator.n_samples_seen_ == 500 and not adapter.clone().predict_proba_one({})
    stream = [(row, 3 * row[0]) for row in DICTS[:500]]
    assert evaluate.progressive_val_score(stream, regressor().to_river(), metrics.R2()).get() > 0.9


def test_a_dict_that_is_refilled_after_its_prediction_is_learned_as_it_then_stands():
    refilled, fresh, buffer = classifier("adaptive"), classifier("adaptive"), np.zeros(())
    for at, (a, b) in enumerate(X[:80, :2].tolist()):
        word = "7" if at == 50 else "ab"[at % 2]
        row = {"a": a, "word": word, "b": buffer if at % 3 else b}
        refilled.predict_one(row)
        buffer[()] = b
        row["a"] = a if at % 2 else -a
        refilled.learn_one(row, Y[at])
        fresh.partial_fit([row | {"b": b}], Y[at : at + 1])
    assert refilled.predict_proba_one(row) == pytest.approx(fresh.predict_proba_one(row), abs=1e-5)
