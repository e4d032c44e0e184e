"""Fill the kernel cache in advance, by running each kind of model on a few rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bayesfly.common import checks
from bayesfly.inference import fit_stream, predict
from bayesfly.inference.rules.catalogue import RULES
from bayesfly.models import BayesianMLP, FlyModel
from bayesfly.models.heads.catalogue import HEADS

_ROWS, _CELLS = 48, 256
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
    from bayesfly.common import jit

    names = [rules] if isinstance(rules, str) else list(RULES if rules is None else rules)
    fusable = [name for name in names if RULES[checks.one_of("rule", name, RULES)].fusable]
    folder = jit.writable_cache_folder()
    with jit.notice.silenced(), torch.random.fork_rng(devices=[]):
        for name in fusable:
            _compile_rule(name)
        _compile_likelihoods()
        _compile_heads()
        _compile_estimators()
    return folder


def _rows(width: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((_ROWS, width), np.float32)
    return x, np.arange(_ROWS) % 2


def _use(model: nn.Module, x: np.ndarray, y: np.ndarray, **options: Any) -> None:
    for batch in (1, _ROWS):
        fit_stream(model, (x, y), batch_size=batch, engine="fused", progress=False, **options)
        predict(model, x[:batch])


def _compile_rule(name: str) -> None:
    # A layer this wide also needs the kernel with which threads share it.
    for model in (BayesianMLP([8, 2000, 2]), FlyModel(8, 2, kenyon_cells=_CELLS)):
        _use(model, *_rows(8), rule=name)


def _compile_likelihoods() -> None:
    x, y = _rows(8)
    targets = np.eye(2, dtype=np.float32)[y]
    for likelihood in ("categorical", "bernoulli", "gaussian"):
        _use(BayesianMLP([8, 4, 2]), x, targets, likelihood=likelihood)


def _compile_heads() -> None:
    for head in HEADS:
        _use(FlyModel(8, 2, head=head, kenyon_cells=_CELLS), *_rows(8))
        _use(FlyModel(784, 2, head=head, kenyon_cells=_CELLS), *_rows(784))
    for width in _WIDTHS:
        predict(FlyModel(width, 2, kenyon_cells=_CELLS), _rows(width)[0])


def _compile_estimators() -> None:
    from bayesfly.estimator import FlyClassifier

    x, y = _rows(8)
    for head in HEADS:
        FlyClassifier(head).fit(x, y).predict_proba(x)
