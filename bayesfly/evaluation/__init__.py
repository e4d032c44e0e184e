"""What measures: uncertainty, OOD detection, calibration and continual learning."""

from bayesfly.evaluation.calibration import accuracy, brier_score, expected_calibration_error, nll
from bayesfly.evaluation.continual import (
    accumulated_accuracy,
    average_accuracy,
    backward_transfer,
    forward_transfer,
    memory_rigidity,
)
from bayesfly.evaluation.ood import fpr_at_tpr, ood_auroc
from bayesfly.evaluation.uncertainty import Uncertainty, uncertainties

__all__ = [
    "Uncertainty",
    "accumulated_accuracy",
    "accuracy",
    "average_accuracy",
    "backward_transfer",
    "brier_score",
    "expected_calibration_error",
    "forward_transfer",
    "fpr_at_tpr",
    "memory_rigidity",
    "nll",
    "ood_auroc",
    "uncertainties",
]
