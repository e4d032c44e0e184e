"""Twelve raw tables against refitted boosting; useless columns; free text; and explanations."""

from typing import Any

import numpy as np

from evaluation.boosting import abilities, protocol
from evaluation.boosting.protocol import BOOSTING, OURS
from evaluation.common import report, sweep
from evaluation.drift import streams
from evaluation.drift.streams import Stream

CLASSES = ("bank", "flights", "letters", "occupancy", "rodents")
TABLES = (*CLASSES, "air", "beijing", "bikes", "diamonds", "hotel", "traffic", "turbine")
SPOILED, ADDITIONS = ("diamonds", "hotel"), ("30 columns of noise", "a column of unique ids")
HEADS = ("adaptive", "full")
Results = list[dict[str, Any]]


def measure(method: str, table: str, added: str, seed: int, tiny: bool) -> dict[str, Any]:
    if tiny:
        x, y = streams.read("bank" if table in CLASSES else "bikes", tiny)
    else:
        x, y = streams.raw_table(table)
    rng = np.random.default_rng(seed)
    if added == ADDITIONS[0]:
        x = x.assign(**{f"noise {n}": rng.standard_normal(len(y)) for n in range(30)})
    elif added:
        x = x.assign(id=[f"id-{n:x}" for n in rng.permutation(len(y))])
    if method == OURS:  # so that compiling the kernels is not timed
        protocol.score(method, Stream(x[:20], y[:20]), seed, 10)
    return protocol.score(method, Stream(x, y), seed, 100 if tiny else protocol.BATCH)


def _mean(results: Results, key: str, **wanted: Any) -> float:
    return float(np.mean([run[key] for run in sweep.select(results, **wanted)]))


def _tables(results: Results, names: tuple[str, ...]) -> str:
    rows, totals = [], np.zeros(2)
    for name in names:
        (ours, theirs), seconds = (
            [
                _mean(results, key, method=method, table=name, added="")
                for method in (OURS, BOOSTING)
            ]
            for key in ("loss", "seconds")
        )
        loss = "log loss" if name in CLASSES else "mean absolute error"
        figures = f"{ours:.4g}", f"{theirs:.4g}", f"{ours / theirs:.2f}"
        rows.append([name, loss, *figures, *(f"{taken:.1f}" for taken in seconds)])
        totals += seconds
    header = ["table", "loss", OURS, BOOSTING, "ratio", f"{OURS}, CPU s", f"{BOOSTING}, CPU s"]
    return report.table(header, [*rows, ["all", "", "", "", "", *(f"{t:.0f}" for t in totals)]])


def _additions(results: Results, names: tuple[str, ...]) -> str:
    def rise(method: str, table: str, added: str) -> str:
        after, before = (
            _mean(results, "loss", method=method, table=table, added=a) for a in (added, "")
        )
        return f"{after / before - 1:+.1%}"

    rows = [
        [f"{t} with {a}", rise(OURS, t, a), rise(BOOSTING, t, a)] for t in names for a in ADDITIONS
    ]
    return report.table(["change in the error", OURS, BOOSTING], rows)


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__).parse_args(argv)
    tables, spoiled = (("bank", "hotel"), ("hotel",)) if args.tiny else (TABLES, SPOILED)

    def run(job: Any, settings: list[dict[str, Any]], once: str = "") -> Results:
        """The method ``once`` has a single seed."""
        seeded = [
            setting | {"seed": seed, "tiny": args.tiny}
            for setting in settings
            for seed in range(1 if setting.get("method") == once else args.seeds)
        ]
        return sweep.run(job, seeded, "boosting", args)

    cases = [(table, "") for table in tables] + [(t, a) for t in spoiled for a in ADDITIONS]
    settings = [{"method": m, "table": t, "added": a} for t, a in cases for m in (OURS, BOOSTING)]
    results, readers = run(measure, settings, BOOSTING), (*HEADS, abilities.REGRESSION)
    texts = run(abilities.messages, [{"method": m} for m in readers], abilities.REGRESSION)
    explained = run(abilities.explanations, [{"head": head} for head in HEADS])
    accuracies = [
        report.spread(r["accuracy"] for r in sweep.select(texts, method=m)) for m in readers
    ]
    shares = [
        [
            head,
            f"{_mean(explained, 'correlation', head=head):.3f}",
            f"{_mean(explained, 'noise', head=head):.1%}",
            f"{max(r['gap'] for r in sweep.select(explained, head=head)):.0e}",
        ]
        for head in HEADS
    ]
    parts = (
        _tables(results, tables),
        _additions(results, spoiled),
        report.table(["BANKING77", *readers], [["accuracy, %", *accuracies]]),
        report.table(
            [
                "explain",
                "least correlation with a term",
                "share of the noise columns",
                "largest gap in the sum",
            ],
            shares,
        ),
        f"bayesfly's figures are over {report.seeds(args.seeds)}, and the peers' over one.",
    )
    report.finish(args, "boosting", "\n\n".join(parts), "evaluation.boosting")
