"""What measures: uncertainty, OOD detection, calibration, continual learning and comparisons."""

from bayesfly.evaluation.abstention import Abstainer, accuracy_coverage
from bayesfly.evaluation.calibration import accuracy, brier_score, expected_calibration_error, nll
from bayesfly.evaluation.comparison.run import Run
from bayesfly.evaluation.comparison.study import compare
from bayesfly.evaluation.comparison.table import Comparison
from bayesfly.evaluation.continual import (
    accumulated_accuracy,
    average_accuracy,
    backward_transfer,
    forward_transfer,
    memory_rigidity,
)
from bayesfly.evaluation.diagnostics import (
    SigmaTracker,
    average_online_accuracy,
    dormant_units,
    stable_rank,
    weight_magnitude,
)
from bayesfly.evaluation.ood import fpr_at_tpr, ood_auroc
from bayesfly.evaluation.plots import (
    plot_accuracy_coverage,
    plot_accuracy_matrix,
    plot_average_accuracy,
    plot_band,
    plot_extremes,
    plot_kenyon_activity,
    plot_learning_curve,
    plot_reliability,
    plot_roc,
    plot_sigma,
    plot_uncertainty,
)
from bayesfly.evaluation.uncertainty import Uncertainty, uncertainties

__all__ = [
    "Abstainer",
    "Comparison",
    "Run",
    "SigmaTracker",
    "Uncertainty",
    "accumulated_accuracy",
    "accuracy",
    "accuracy_coverage",
    "average_accuracy",
    "average_online_accuracy",
    "backward_transfer",
    "brier_score",
    "compare",
    "dormant_units",
    "expected_calibration_error",
    "forward_transfer",
    "fpr_at_tpr",
    "memory_rigidity",
    "nll",
    "ood_auroc",
    "plot_accuracy_coverage",
    "plot_accuracy_matrix",
    "plot_average_accuracy",
    "plot_band",
    "plot_extremes",
    "plot_kenyon_activity",
    "plot_learning_curve",
    "plot_reliability",
    "plot_roc",
    "plot_sigma",
    "plot_uncertainty",
    "stable_rank",
    "uncertainties",
    "weight_magnitude",
]
