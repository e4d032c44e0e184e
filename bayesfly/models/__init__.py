"""What holds weights: Gaussian parameters, layers, networks, the fly expansion and its heads."""

from bayesfly.likelihoods.outputs import Belief
from bayesfly.models.conv import BayesianConv2d
from bayesfly.models.convert import bayesianize, to_deterministic
from bayesfly.models.draws import draw
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.fly import FlyModel
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.heads.base import CodeBlock, Head
from bayesfly.models.heads.conjugate import ConjugateHead
from bayesfly.models.heads.mean_field import MBONHead
from bayesfly.models.linear import BayesianLinear
from bayesfly.models.mlp import BayesianMLP
from bayesfly.models.multihead import MultiHead
from bayesfly.models.passes import sampling
from bayesfly.models.structure import gaussians

__all__ = [
    "BayesianConv2d",
    "BayesianLinear",
    "BayesianMLP",
    "Belief",
    "CodeBlock",
    "ConjugateHead",
    "FlyExpansion",
    "FlyModel",
    "GaussianParameter",
    "Head",
    "MBONHead",
    "MultiHead",
    "bayesianize",
    "draw",
    "gaussians",
    "sampling",
    "to_deterministic",
]
