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
    from bayesfly.tables.reports.explanation import Explanation
    from bayesfly.tables.reports.health import Health

__version__ = "0.3.0"

__all__ = [
    "Explanation",
    "FitResult",
    "FlyClassifier",
    "FlyRegressor",
    "Health",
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


_ON_DEMAND = {  # since they load scikit-learn or numba
    "Explanation": "reports.explanation",
    "FlyClassifier": "classifier",
    "FlyRegressor": "regressor",
    "Health": "reports.health",
}


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(f"bayesfly.tables.{_ON_DEMAND[name]}"), name)
    raise AttributeError(f"module 'bayesfly' has no attribute {name!r}")
