"""The estimators, under the module name by which they can be imported."""

from bayesfly.tables.classifier import FlyClassifier

__all__ = ["FlyClassifier"]
