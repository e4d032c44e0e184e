"""The learning rules, and the functions in which new ones are written."""

from bayesfly.inference.rules.adam import Adam
from bayesfly.inference.rules.base import Rule, Synapses
from bayesfly.inference.rules.cbp import ContinualBackprop
from bayesfly.inference.rules.ewc import EWC
from bayesfly.inference.rules.ewc_stream import StreamingEWC
from bayesfly.inference.rules.exact import Exact
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.l2_init import L2Init
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.primitives import clip, exp, limit, sqrt, where
from bayesfly.inference.rules.sgd import SGD
from bayesfly.inference.rules.shrink_perturb import ShrinkPerturb
from bayesfly.inference.rules.si import SI

__all__ = [
    "EWC",
    "FOOVB",
    "MESU",
    "SGD",
    "SI",
    "Adam",
    "ContinualBackprop",
    "Exact",
    "L2Init",
    "MatrixMESU",
    "Rule",
    "ShrinkPerturb",
    "StreamingEWC",
    "Synapses",
    "clip",
    "exp",
    "limit",
    "sqrt",
    "where",
]
