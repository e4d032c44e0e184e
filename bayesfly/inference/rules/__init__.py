"""The learning rules, and the functions in which new ones are written."""

from bayesfly.inference.rules.base import Rule, Synapses
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.primitives import clip, exp, limit, sqrt, where
from bayesfly.inference.rules.sgd import SGD

__all__ = ["FOOVB", "MESU", "SGD", "Rule", "Synapses", "clip", "exp", "limit", "sqrt", "where"]
