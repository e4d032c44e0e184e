"""Keep your network and your loop: convert the first, and swap the optimizer of the second."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesfly
from bayesfly import data, evaluation, inference, models

torch.manual_seed(0)
train, (x_test, y_test) = data.load("mnist", sample=True)
loader = DataLoader(TensorDataset(*map(torch.from_numpy, train)), batch_size=16, shuffle=True)
network = nn.Sequential(
    *(nn.Conv2d(1, 8, 5), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3)),
    *(nn.Flatten(), nn.Linear(512, 10)),
)

model = models.bayesianize(network)
optimizer = inference.MESUOptimizer(model, reduction="mean", batch_size=16, N=100_000)
for x, y in loader:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()  # in training mode the model samples
    optimizer.step(batch_size=len(y))

prediction = bayesfly.predict(model, x_test, samples=8)
print(f"accuracy {evaluation.accuracy(prediction.probs, y_test):.3f}")
