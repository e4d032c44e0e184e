"""Models that learn from a never-ending stream and know what they don't know."""

from typing import TYPE_CHECKING, Any

from bayesfly import data, evaluation, inference, models
from bayesfly.inference import FitResult, Learner, Prediction, adapt, fit_stream, predict
from bayesfly.loading import load

if TYPE_CHECKING:
    from bayesfly.tables.classifier import FlyClassifier

__version__ = "0.1.0"

__all__ = [
    "FitResult",
    "FlyClassifier",
    "Learner",
    "Prediction",
    "adapt",
    "data",
    "evaluation",
    "fit_stream",
    "inference",
    "load",
    "models",
    "predict",
]


def __getattr__(name: str) -> Any:
    if name == "FlyClassifier":  # imported on demand, since it loads scikit-learn
        from bayesfly.tables.classifier import FlyClassifier

        return FlyClassifier
    raise AttributeError(f"module 'bayesfly' has no attribute {name!r}")
