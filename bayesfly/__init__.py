"""Models that learn from a never-ending stream and know what they don't know."""

from bayesfly import data, evaluation, inference, models
from bayesfly.inference import FitResult, Learner, Prediction, fit_stream, predict

__version__ = "0.1.0"

__all__ = [
    "FitResult",
    "Learner",
    "Prediction",
    "data",
    "evaluation",
    "fit_stream",
    "inference",
    "models",
    "predict",
]
