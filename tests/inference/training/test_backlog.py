"""Single rows are booked late. Nobody who looks at the learner in between may be able to tell."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import Learner, inference
from tests.helpers import assert_same, blobs, fly, mlp

X, Y = blobs(700)
IN_TURN = np.r_[np.arange(520), 520 + np.argsort(Y[520:], kind="stable")]
RAW, LABELS = 50 + 20 * X[IN_TURN], Y[IN_TURN]
# name: the model, the learner's options, and the targets.
CASES = {
    "automatic replay": (mlp, {}, LABELS),
    "reservoir": (mlp, {"replay": "reservoir"}, LABELS),
    "der++": (fly, {"replay": "der++"}, LABELS),
    "regression": (lambda: mlp((5, 6, 1)), {"likelihood": "gaussian"}, 300 + 9 * RAW[:, 0]),
    "inner scales": (lambda: nn.Sequential(nn.Flatten(), mlp()), {"rule": "si"}, LABELS),
    "dirichlet": (lambda: fly("dirichlet"), {}, LABELS),
}


def saved(learner, folder):
    learner.save(folder / "file")
    return bayesfly.load(folder / "file")


def on_a_copied_model(learner, folder):
    return Learner(copy.deepcopy(learner.model))


LOOKS = {
    "predict": lambda learner, _: (learner.predict(RAW[:3]).ood_score, learner)[1],
    "state_dict": lambda learner, _: (learner.model.state_dict(), learner)[1],
    "pickle": lambda learner, _: pickle.loads(pickle.dumps(learner)),
    "save": saved,
    "new learner": lambda learner, _: Learner(learner.model),
    "copied model": on_a_copied_model,
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=3)
@given(st.dictionaries(st.integers(500, 699), st.sampled_from(list(LOOKS)), min_size=4, max_size=9))
def test_steps_between_any_looks_end_as_one_block_does(name, tmp_path_factory, looks):
    (build, options, y), folder = CASES[name], tmp_path_factory.mktemp("looks")
    whole, live = (Learner(build(), seed=0, **options) for _ in range(2))
    whole.fit((RAW, y))
    live.fit((RAW[:500], y[:500]))
    for row in range(500, 700):
        live.step(RAW[row], y[row])
        live = LOOKS[looks[row]](live, folder) if row in looks else live
    assert_same(live.model, whole.model)
    if whole.replay is not None:
        np.testing.assert_equal(live.replay.memory, whole.replay.memory)
    np.testing.assert_array_equal(*(side.predict(RAW).ood_score for side in (live, whole)))


def test_a_replay_that_the_user_holds_is_up_to_date_after_each_step():
    replay = inference.Reservoir(size=1000)
    learner = Learner(mlp(), replay=replay, seed=0)
    for row in range(400):
        learner.step(X[row], Y[row])
        assert replay.seen == row + 1
    np.testing.assert_array_equal(replay.memory["x"][:400], X[:400])


def test_loading_weights_drops_no_row_into_the_loaded_state():
    source, target = (Learner(mlp(), "mesu", seed=seed) for seed in (0, 1))
    source.fit((RAW, LABELS))
    target.fit((RAW[:600], LABELS[:600]))
    for row in range(600, 610):
        target.step(RAW[row], LABELS[row])
    state = {name: torch.clone(tensor) for name, tensor in source.model.state_dict().items()}
    target.model.load_state_dict(state)
    assert_same(target.model, state)
