"""The ways to run a model. For each call, the first that supports the model is taken."""

from bayesfly.inference.backends.autograd import AutogradBackend
from bayesfly.inference.backends.base import Backend
from bayesfly.inference.backends.closed_form import ClosedFormBackend
from bayesfly.inference.backends.compiled import CompiledBackend
from bayesfly.inference.backends.matrix.backend import MatrixBackend

BACKENDS: list[type[Backend]] = [CompiledBackend, ClosedFormBackend, MatrixBackend, AutogradBackend]
