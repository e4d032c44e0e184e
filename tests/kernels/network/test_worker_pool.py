"""Wide layers learn the same on any number of threads."""

import pytest

import bayesfly
from bayesfly import models
from bayesfly.kernels.network import worker_pool
from tests.helpers import assert_same, blobs, on_threads


@pytest.mark.parametrize(
    ("rule", "batch"), [("mesu", 1), ("mesu", 7), ("l2-init", 1), ("ewc-stream", 7)]
)
def test_wide_layers_learn_the_same_on_three_threads(rule, batch, monkeypatch):
    sizes, run = [], worker_pool.run
    monkeypatch.setattr(
        worker_pool, "run", lambda main, size: sizes.append(size) or run(main, size)
    )
    options = {"N": 3000} if rule == "mesu" else {}

    def trained():
        model = models.BayesianMLP([301, 403, 257, 3], bias=True, seed=0, init="deep")
        stream = blobs(140, 301)
        bayesfly.fit_stream(
            model, stream, rule, batch_size=batch, engine="fused", seed=0, **options
        )
        return model

    assert_same(on_threads(3, trained), trained())
    assert sizes
