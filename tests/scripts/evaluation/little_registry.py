"""Trials for the tests of the runner. A worker imports them at once, since torch is not needed."""

import os

import numpy as np

from evaluation.trials import oracles


def little_registry():
    return {
        "passes": abs,
        "fails": lambda seed: oracles.require(False, f"measured {seed}"),
        "raises": lambda seed: {}[seed],
        "overflows": lambda seed: np.exp(1000.0),
        "crashes": lambda seed: os._exit(1),
        "follows": abs,
    }
