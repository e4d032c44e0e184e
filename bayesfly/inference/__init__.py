"""What runs a model: the learner, prediction and the rules."""

from bayesfly.inference.calling import step_seed
from bayesfly.inference.fit import fit_stream
from bayesfly.inference.learner import Learner
from bayesfly.inference.optimizers import FOOVBOptimizer, MESUOptimizer
from bayesfly.inference.prediction import Prediction
from bayesfly.inference.predictor import predict
from bayesfly.inference.pyro_export import to_pyro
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
    "FOOVBOptimizer",
    "FitResult",
    "L2Init",
    "Learner",
    "MESUOptimizer",
    "Prediction",
    "Rule",
    "ShrinkPerturb",
    "StreamingEWC",
    "fit_stream",
    "predict",
    "step_seed",
    "to_pyro",
]
