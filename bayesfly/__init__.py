"""Models that learn from a never-ending stream and know what they don't know."""

import importlib
from typing import TYPE_CHECKING, Any

from bayesfly import data, evaluation, inference, models
from bayesfly.compiling import compile_kernels
from bayesfly.inference import (
    FitResult,
    Learner,
    Prediction,
    adapt,
    fit_posterior,
    fit_stream,
    predict,
)
from bayesfly.loading import load

if TYPE_CHECKING:
    from bayesfly.tables.classifier import FlyClassifier
    from bayesfly.tables.regressor import FlyRegressor

__version__ = "0.3.0"

__all__ = [
    "FitResult",
    "FlyClassifier",
    "FlyRegressor",
    "Learner",
    "Prediction",
    "adapt",
    "compile_kernels",
    "data",
    "evaluation",
    "fit_posterior",
    "fit_stream",
    "inference",
    "load",
    "models",
    "predict",
]


def __getattr__(name: str) -> Any:
    if name in ("FlyClassifier", "FlyRegressor"):  # on demand, since they load scikit-learn
        module = importlib.import_module(f"bayesfly.tables.{name.removeprefix('Fly').lower()}")
        return getattr(module, name)
    raise AttributeError(f"module 'bayesfly' has no attribute {name!r}")
