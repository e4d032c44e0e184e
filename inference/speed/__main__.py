"""Time the engines against plain PyTorch. Every ratio comes from one run, at equal threads.

Run it on an idle machine. What is compared is timed alternately, and each time is a median.
"""

import argparse

import torch

from evaluation.common import report, sweep
from inference.speed.calls import calls, threads
from inference.speed.matrix import matrix
from inference.speed.networks import baselines, cnn, engines, limit, mesu
from inference.speed.scaling import scaling
from inference.speed.timing import Stopwatch

PARTS = {
    part.__name__: part
    for part in (calls, threads, scaling, mesu, limit, baselines, engines, cnn, matrix)
}


def main(argv: list[str] | None = None) -> None:
    parser: argparse.ArgumentParser = sweep.parser(__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    stopwatch = Stopwatch(args.tiny)
    for name in args.parts:
        count = "1 and 2" if name == "threads" else args.threads
        text = f"{PARTS[name](stopwatch)}\n\n{count} thread(s), torch {torch.__version__}."
        report.finish(args, f"speed_{name}", text, f"inference.speed --parts {name}")


if __name__ == "__main__":
    main()
