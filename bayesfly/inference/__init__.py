"""What runs a model: the learner, prediction and the rules."""

from bayesfly.inference.adapt import adapt
from bayesfly.inference.bridges.optimizers import FOOVBOptimizer, MatrixMESUOptimizer, MESUOptimizer
from bayesfly.inference.bridges.pyro_export import to_pyro
from bayesfly.inference.prediction import predict
from bayesfly.inference.prepared.calling import step_seed
from bayesfly.inference.replay import DarkExperience, GaussianReplay, Replay, Reservoir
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
    MatrixMESU,
    Rule,
    ShrinkPerturb,
    StreamingEWC,
)
from bayesfly.inference.training.learner import Learner, fit_stream
from bayesfly.inference.training.posterior import fit_posterior
from bayesfly.inference.training.result import FitResult
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.categorical import Categorical
from bayesfly.likelihoods.prediction import Prediction

__all__ = [
    "EWC",
    "FOOVB",
    "MESU",
    "SGD",
    "SI",
    "Adam",
    "Categorical",
    "ContinualBackprop",
    "DarkExperience",
    "Exact",
    "FOOVBOptimizer",
    "FitResult",
    "GaussianReplay",
    "L2Init",
    "Learner",
    "Likelihood",
    "MESUOptimizer",
    "MatrixMESU",
    "MatrixMESUOptimizer",
    "Prediction",
    "Replay",
    "Reservoir",
    "Rule",
    "ShrinkPerturb",
    "StreamingEWC",
    "adapt",
    "fit_posterior",
    "fit_stream",
    "predict",
    "step_seed",
    "to_pyro",
]
