"""The full-covariance head: its sums, their solution, and how that is read."""

from bayesfly.models.heads.full.head import FullHead

__all__ = ["FullHead"]
