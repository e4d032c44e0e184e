"""Data sets, and the scenarios that turn them into streams of tasks."""

from bayesfly.data.boundaries import blurry
from bayesfly.data.folders import ImageFolder
from bayesfly.data.images import load
from bayesfly.data.incremental import class_incremental, imbalanced, odours
from bayesfly.data.permutations import label_permuted, permuted
from bayesfly.data.rotations import rotated
from bayesfly.data.scenario import Dataset, Scenario, Task

__all__ = [
    "Dataset",
    "ImageFolder",
    "Scenario",
    "Task",
    "blurry",
    "class_incremental",
    "imbalanced",
    "label_permuted",
    "load",
    "odours",
    "permuted",
    "rotated",
]
