"""What runs a model: the learner, prediction and the rules."""

from bayesfly.inference.fit import fit_stream
from bayesfly.inference.learner import Learner
from bayesfly.inference.prediction import Prediction
from bayesfly.inference.predictor import predict
from bayesfly.inference.result import FitResult
from bayesfly.inference.rules import (
    EWC,
    FOOVB,
    MESU,
    SGD,
    SI,
    Adam,
    ContinualBackprop,
    Exact,
    L2Init,
    Rule,
    ShrinkPerturb,
    StreamingEWC,
)

__all__ = [
    "EWC",
    "FOOVB",
    "MESU",
    "SGD",
    "SI",
    "Adam",
    "ContinualBackprop",
    "Exact",
    "FitResult",
    "L2Init",
    "Learner",
    "Prediction",
    "Rule",
    "ShrinkPerturb",
    "StreamingEWC",
    "fit_stream",
    "predict",
]
