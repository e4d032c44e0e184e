"""Fill the kernel cache in advance, by running each kind of model on a few rows."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bayesfly.common import checks
from bayesfly.inference import Learner, predict
from bayesfly.inference.replay.registry import REPLAYS
from bayesfly.inference.rules.registry import RULES
from bayesfly.likelihoods.registry import LIKELIHOODS
from bayesfly.models import BayesianMLP, FlyModel
from bayesfly.models.heads.registry import HEADS

_ROWS, _MANY_ROWS, _LIVE_STEPS, _CELLS = 48, 400, 3, 256
# The encoder has a form for tables, for images, for wide and for very wide rows.
_WIDTHS = (8, 784, 2500, 10_000, 40_000)


def compile_kernels(rules: Sequence[str] | None = None) -> Path:
    """Compile now what first calls would otherwise wait for, and return the cache's folder.

    Call it while an image is built, or before a service takes requests. It covers the networks, the
    built-in heads and likelihoods, and the estimators. ``python -m bayesfly --compile`` does the
    same. Rules of your own are compiled in each process.

    Args:
        rules: The names of the rules to compile, at their default options. None is all of them.

    Raises:
        OSError: If the folder cannot be written to, so that nothing would be kept.
    """
    from bayesfly.kernels.compiler import jit

    names = [rules] if isinstance(rules, str) else list(RULES if rules is None else rules)
    fusable = [name for name in names if RULES[checks.one_of("rule", name, RULES)].fusable]
    fusable = [name for name in fusable if not RULES[name]._has_matrices]
    folder = jit.writable_cache_folder()
    with jit.notice.silenced(), torch.random.fork_rng(devices=[]):
        for name in fusable:
            _compile_rule(name)
        _compile_losses()
        _compile_heads()
        _compile_estimators()
    return folder


def _rows(width: int, rows: int = _ROWS) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    return x, (x[:, 0] > 0).astype(np.int64)


def _use(model: nn.Module, x: np.ndarray, y: np.ndarray, **options: Any) -> None:
    """Learn in blocks, in batches and between predictions, each of which has its own kernels."""
    learner = Learner(model, engine="fused", **options)
    for batch in (1, len(y)):
        learner.fit((x, y), batch_size=batch, progress=False)
        learner.predict(x).ood_score  # noqa: B018 - it is computed when it is read
    for row in range(_LIVE_STEPS):
        learner.step(x[row : row + 1], y[row : row + 1])
        learner.predict(x[row]).ood_score  # noqa: B018


def _compile_rule(name: str) -> None:
    # A layer this wide also needs the kernel with which threads share it.
    for model in (BayesianMLP([8, 2000, 2]), FlyModel(8, 2, kenyon_cells=_CELLS)):
        _use(model, *_rows(8), rule=name)


def _compile_losses() -> None:
    x, y = _rows(8)
    for likelihood in LIKELIHOODS:
        _use(BayesianMLP([8, 4, 2]), x, np.eye(2)[y], likelihood=likelihood)
    for replay in REPLAYS:
        _use(BayesianMLP([8, 4, 2]), x, y, replay=replay)


def _compile_heads() -> None:
    for head, width in itertools.product(HEADS, _WIDTHS[:2]):
        _use(FlyModel(width, 2, head=head, kenyon_cells=_CELLS), *_rows(width, _MANY_ROWS))
    (x, y), learner = _rows(8), Learner(FlyModel(8, 2, head="full"))
    learner.fit((x, y), progress=False)
    learner.predict(x).labels  # noqa: B018 - a head of this size solves for them alone
    for width in _WIDTHS:
        predict(FlyModel(width, 2, kenyon_cells=_CELLS), _rows(width)[0])


def _compile_estimators() -> None:
    from bayesfly.tables.classifier import FlyClassifier
    from bayesfly.tables.regressor import FlyRegressor

    x, y = _rows(8, _MANY_ROWS)
    regressing = [name for name, head in HEADS.items() if len(head.likelihoods or ()) > 1]
    for kind, head in [
        *((FlyClassifier, h) for h in HEADS),
        *((FlyRegressor, h) for h in regressing),
    ]:
        estimator = kind(head, kenyon_cells=_CELLS).fit(x, y)
        estimator.predict(x)
        estimator.ood_score(x)
        for row in range(_LIVE_STEPS):
            estimator.learn_one(dict(enumerate(x[row])), y[row])
            estimator.predict_one(dict(enumerate(x[row])))
