"""The estimators, under the module name by which they can be imported."""

from bayesfly.tables.classifier import FlyClassifier
from bayesfly.tables.regressor import FlyRegressor

__all__ = ["FlyClassifier", "FlyRegressor"]
