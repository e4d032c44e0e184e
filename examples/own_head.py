"""Add a head in one small class: a Gaussian over the code for each class."""

import tempfile

import numpy as np

import bayesfly
from bayesfly import data, evaluation, models


class ClassGaussians(models.ConjugateHead):
    """Class c's codes are N(m_c, spread^2), and m_c has the prior N(0, spread^2)."""

    def __init__(self, kenyon_cells: int, n_classes: int, spread: float = 0.15) -> None:
        super().__init__(kenyon_cells, n_classes)
        self.spread = spread
        self.add_statistic("counts", per_class=True)
        self.add_statistic("sums", kenyon_cells, per_class=True)

    def update(
        self, code: models.CodeBlock, y: np.ndarray, weights: np.ndarray, batch: int
    ) -> None:
        np.add.at(self.get_buffer("counts").numpy(), y, weights)
        sums = self.get_buffer("sums").numpy()
        np.add.at(sums, (code.cells, y[:, None]), weights[:, None] * code.values)

    def belief(self, code: models.CodeBlock) -> models.Belief:
        evidence = self.remembered("counts") + 1
        means, z = self.remembered("sums") / evidence, code.dense(self.in_features)
        distances = (z**2).sum(1)[:, None] - 2 * z @ means + (means**2).sum(0)
        logits = -distances / (2 * self.spread**2)
        deviation = np.sqrt(distances / evidence) / self.spread  # from not knowing the means
        return models.Belief(logits, deviation, novelty=distances.min(1))


def build() -> models.FlyModel:
    return models.FlyModel(784, 10, head=ClassGaussians, seed=0)


if __name__ == "__main__":
    mnist = data.load("mnist", sample=True)
    stream = data.class_incremental(mnist, seed=0)
    first = bayesfly.fit_stream(build(), stream[:2], evaluate=0).learner
    with tempfile.TemporaryDirectory() as folder:
        first.save(f"{folder}/run.safetensors")
        learner = bayesfly.load(f"{folder}/run.safetensors")
    learner.fit(stream, start=learner.position, evaluate=0)

    known = learner.predict(mnist.test[0])
    unknown = learner.predict(data.load("fashion-mnist", sample=True).test[0])
    print(f"accuracy {evaluation.accuracy(known.probs, mnist.test[1]):.3f}")
    print(f"epistemic entropy {known.epistemic.mean():.4f}")
    print(f"AUROC {evaluation.ood_auroc(known.novelty, unknown.novelty):.3f}")
