"""What runs a model: the learner, prediction and the rules."""

from bayesfly.inference.fit import fit_stream
from bayesfly.inference.learner import Learner
from bayesfly.inference.predictor import predict
from bayesfly.inference.prediction import Prediction
from bayesfly.inference.result import FitResult
from bayesfly.inference.rules import FOOVB, MESU, SGD, Rule

__all__ = [
    "FOOVB",
    "MESU",
    "SGD",
    "FitResult",
    "Learner",
    "Prediction",
    "Rule",
    "fit_stream",
    "predict",
]
