"""Run the trials, print each failure as it comes, and exit with 1 if there was any."""

import argparse
import re
import sys

import bayesfly
from evaluation.trials import registry, runner


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m evaluation.trials", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("-k", "--match", default="", help="a regular expression for trials' names")
    parser.add_argument("--list", action="store_true", help="print the names, and run nothing")
    parser.add_argument("--verbose", action="store_true", help="also print the trials that pass")
    options = parser.parse_args(arguments)
    names = [name for name in registry.trials() if re.search(options.match, name)]
    if not names:
        parser.error(f"no trial's name matches {options.match!r}")
    if options.list:
        print(*names, sep="\n")
        return 0

    print(f"{len(names) * len(options.seeds):,} trials of {bayesfly.__path__[0]}", flush=True)
    results = []
    for result in runner.run(registry.trials, names, options.seeds):
        results.append(result)
        if result.failure or options.verbose:
            print(result, flush=True)
    failed = sum(result.failure is not None for result in results)
    seconds = sum(result.seconds for result in results)
    print(f"{failed:,} failed and {len(results) - failed:,} passed, in {seconds:.0f} s of CPU time")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
