"""Train a conjugate head on shards under Dask, and merge them into the model of one pass."""

import argparse
import functools

import numpy as np
from dask.distributed import Client

import bayesfly
from bayesfly import data, evaluation, models


def fit_shard(shard: tuple[np.ndarray, np.ndarray]) -> models.FlyModel:
    model = models.FlyModel(784, 10, head="full", kenyon_cells=1000, seed=0)  # one seed, one wiring
    bayesfly.fit_stream(model, shard, progress=False)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--dask", metavar="ADDRESS", help="a scheduler. By default, two local workers"
    )
    address = parser.parse_args().dask
    (x, y), (x_test, y_test) = data.load("mnist", sample=True)
    shards = list(zip(np.array_split(x, 4), np.array_split(y, 4), strict=True))

    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(address) if address else Client(**local) as client:
        parts = client.gather(client.map(fit_shard, client.scatter(shards)))
    merged = bayesfly.predict(functools.reduce(models.FlyModel.merge, parts), x_test)

    one_pass = bayesfly.predict(fit_shard((x, y)), x_test)
    print(f"largest difference from one pass {np.abs(merged.probs - one_pass.probs).max():.1e}")
    print(f"accuracy {evaluation.accuracy(merged.probs, y_test):.3f}")
