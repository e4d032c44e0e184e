"""The learner behind an estimator."""

from typing import Any

import numpy as np
from torch import Tensor

from bayesfly.common.batch import Batch
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.tables.encoding.encoder import TableEncoder


class TableLearner(Learner):
    """It predicts from raw tables too, through its estimator's encoder."""

    encoder: TableEncoder
    _sets_scale = False

    def predict(self, x: Any, *arguments: Any, **options: Any) -> Prediction:
        """An array counts as standardised already, unless the table has categories."""
        with self._training.lock:
            standardised = isinstance(x, np.ndarray | Tensor) and not self.encoder.vocabulary
            if not standardised and not isinstance(x, Batch):
                x = self.encoder.transform(x)
            return super().predict(x, *arguments, **options)
