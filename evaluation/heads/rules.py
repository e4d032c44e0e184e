"""One ``FlyModel(784, 10)`` under five rules, with only the rule's name changed."""

from functools import partial

from bayesfly import data, evaluation, models
from evaluation.common import report, sweep

RULES = ("mesu", "foo-vb", "ewc", "si", "sgd")


def main(argv: list[str] | None = None) -> None:
    parser = sweep.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    args = parser.parse_args(argv)
    tasks, samples, cells = (2, 300, 500) if args.tiny else (10, 10_000, None)
    found = evaluation.compare(
        {rule: rule for rule in RULES},
        partial(
            data.permuted, data.load("mnist", sample=args.tiny), tasks, samples_per_task=samples
        ),
        model=partial(models.FlyModel, 784, 10, kenyon_cells=cells),
        seeds=args.seeds,
        folder=args.out / "fly_rules",
        n_jobs=args.jobs,
    )
    plot, ax = report.figure(1, 1, width=5.5)
    found.plot(ax=ax)
    scale = f"{tasks} permuted tasks, reduced to {samples:,} of the 60,000 images each"
    text = f"{found.to_markdown()}\n\n{scale}. Means and standard errors."
    report.finish(args, "fly_rules", text, "evaluation.heads.rules", plot)


if __name__ == "__main__":
    main()
