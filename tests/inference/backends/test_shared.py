"""What every backend has to do, on each kind of model that it says it supports."""

import numpy as np
import pytest
import torch
from torch import nn

from bayesfly import Learner, models
from bayesfly.common.batch import Batch
from bayesfly.inference.backends import BACKENDS
from bayesfly.inference.backends.base import Steps
from bayesfly.inference.replay.registry import REPLAYS
from bayesfly.likelihoods.outputs import DeferredOutputs
from tests.helpers import HEADS, assert_same, blobs, fly, mlp, plain, weights

X, Y = blobs(90)
# name: the model, and the learner's options. Add one if a new backend supports none of these.
MODELS = {
    "mlp": (mlp, {"rule": "mesu"}),
    "matrix": (mlp, {"rule": "matrix-mesu"}),
    "linear": (lambda: plain((5, 3)), {"rule": "sgd", "lr": 0.1}),
    "module": (
        lambda: nn.Sequential(mlp((5, 8)), nn.Tanh(), models.BayesianLinear(8, 3, seed=0)),
        {"rule": "mesu"},
    ),
    **{head: (lambda head=head: fly(head), {"replay": False}) for head in HEADS},
}
every_backend = pytest.mark.parametrize("kind", BACKENDS, ids=lambda kind: kind.__name__)


def supported(kind):
    """Makers of a fresh binding, for each model that the backend can train."""
    makers = [
        lambda build=build, options=options: Learner(build(), seed=0, **options)._bind()
        for build, options in MODELS.values()
    ]
    found = [make for make in makers if kind.why_unsupported((b := make()).model, b) is None]
    assert found, "no entry of MODELS suits this backend"
    return found


def steps_of(size, rows):
    return Steps(size, np.zeros((rows // size, 2)))


@every_backend
def test_single_rows_give_the_result_of_a_block_and_leave_the_clock_to_the_learner(kind):
    for make in supported(kind):
        block, single, steps, scores = make(), make(), steps_of(1, 90), []
        kind(block).learn(Batch(X, Y), steps)
        assert (steps.done, block.model.training.steps) == (90, 0)
        backend = kind(single)
        for row in range(90):
            backend.learn_one(Batch(X, Y).rows(slice(row, row + 1)), step := steps_of(1, 1))
            single.model.training.steps += step.done
            scores.append(step.scores[0])
        single.model.training.steps = 0
        assert_same(block.module, single.module)
        np.testing.assert_array_equal(scores, steps.scores)


@every_backend
@pytest.mark.parametrize("size", [1, 3])
def test_it_learns_and_keeps_the_outputs_from_before_a_step(kind, size):
    for make in supported(kind):
        backend, last = kind(binding := make()), steps_of(size, size)
        backend.learn(Batch(X[:87], Y[:87]), steps_of(size, 87))
        last.keep_outputs = True
        backend.learn(Batch(X[87:], Y[87:]).rows(slice(size)), last)
        assert last.outputs.draws.shape == (binding.samples, size, 3)
        assert np.mean(binding.module.eval()(torch.tensor(X)).argmax(1).numpy() == Y) > 0.8


@every_backend
def test_a_prediction_repeats_and_changes_nothing(kind):
    for make in supported(kind):
        binding = make()
        kind(binding).learn(Batch(X, Y), steps_of(1, 90))
        if kind.why_unsupported(binding.model, None):
            continue
        before, generator = weights(binding.module), torch.get_rng_state()
        found = [kind.predict(binding.model, Batch(rows), 4, seed=1) for rows in (X, X[7:9])]
        whole, part = (f.resolve() if isinstance(f, DeferredOutputs) else f for f in found)
        assert whole.draws.shape[1:] == (90, 3)
        np.testing.assert_allclose(whole.draws[:, 7:9], part.draws, rtol=1e-4, atol=1e-5)
        assert_same(binding.module, before)
        assert torch.equal(generator, torch.get_rng_state())


@every_backend
@pytest.mark.parametrize("replay", REPLAYS)
def test_under_a_replay_it_learns_or_says_why_not(kind, replay):
    for build, options in MODELS.values():
        try:
            learner = Learner(build(), engine=kind.name, seed=0, **options | {"replay": replay})
        except ValueError as error:
            assert "cannot run this model" in str(error) or "needs no replay" in str(error)
        else:
            learner.fit((X, Y), batch_size=3)
            assert np.mean(learner.predict(X).labels == Y) > 0.8
