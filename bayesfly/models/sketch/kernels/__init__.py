"""The sketch's loops. Importing this loads numba."""

from bayesfly.models.sketch.kernels.combining import combine
from bayesfly.models.sketch.kernels.learning import learn
from bayesfly.models.sketch.kernels.measuring import measure

__all__ = ["combine", "learn", "measure"]
