"""Time from a new process to its first prediction, and its memory, beside River's.

Cold is with an empty kernel cache, and warm with the one that the cold run has filled. The times
include starting Python and all imports. Run it on an idle machine, on Linux.
"""

import os
import subprocess
import sys
import tempfile
import time

from evaluation.common import report, sweep

ROWS = """
import random
random.seed(0)
x = [[random.gauss(0, 1) for _ in range(8)] for _ in range(100)]
y = [int(row[0] > 0) for row in x]
"""
PROGRAMS = {
    "`import torch` alone": "import torch",
    "five permuted tasks on 784-50-10, then two predictions": """
import bayesfly
from bayesfly import data, evaluation, models
stream = data.permuted(data.load("mnist", sample=True), tasks=5, seed=0)
model = models.BayesianMLP([784, 50, 10])
bayesfly.fit_stream(model, stream, rule="mesu", N=300000)
known = bayesfly.predict(model, stream[-1].test[0])
unknown = bayesfly.predict(model, data.load("fashion-mnist", sample=True).test[0])
evaluation.ood_auroc(known.epistemic, unknown.epistemic)
""",
    "`FlyModel(8, 2)`, 100 rows": f"""{ROWS}
import bayesfly
model = bayesfly.models.FlyModel(8, 2)
bayesfly.fit_stream(model, (x, y))
bayesfly.predict(model, x[:1])
""",
    "`FlyClassifier()`, 100 rows": f"""{ROWS}
import bayesfly
bayesfly.FlyClassifier().fit(x, y).predict_proba(x[:1])
""",
    "River's `ARFClassifier()`, 100 rows": f"""{ROWS}
from river import forest
model = forest.ARFClassifier()
for row, label in zip(x, y):
    model.learn_one(dict(enumerate(row)), label)
model.predict_proba_one(dict(enumerate(x[0])))
""",
}
PRINT_PEAK = 'print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])'


def run(program: str, cache: str) -> tuple[float, float]:
    """The seconds that a new process takes, and its peak resident memory in MB."""
    command, began = [sys.executable, "-c", f"{program}\n{PRINT_PEAK}"], time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    return time.perf_counter() - began, int(done.stdout.split()[-1]) / 1024


def main(argv: list[str] | None = None) -> None:
    args = sweep.parser(__doc__).parse_args(argv)
    names = list(PROGRAMS)[-1:] if args.tiny else list(PROGRAMS)
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            (cold, cold_peak), (warm, warm_peak) = (run(PROGRAMS[name], cache) for _ in range(2))
        rows.append([name, f"{cold:.1f}", f"{warm:.1f}", f"{cold_peak:.0f}", f"{warm_peak:.0f}"])
    header = ["a new process", "cold, s", "warm, s", "cold, MB", "warm, MB"]
    report.finish(args, "startup", report.table(header, rows), "inference.speed.startup")


if __name__ == "__main__":
    main()
