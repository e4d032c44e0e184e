"""Demo: learn a few permuted MNIST tasks with MESU, and tell Fashion-MNIST from the digits."""

import argparse
from pathlib import Path

import bayesfly
from bayesfly import data, evaluation, models
from bayesfly.compiling import compile_kernels


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bayesfly", description=__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="use the whole data sets, not the embedded sample")
    add("--tasks", type=int, default=5, help="number of permutations (default: 5)")
    add("--seed", type=int, default=0, help="fixes tasks, weights and noise (default: 0)")
    add("--output", type=Path, default=Path("bayesfly-demo.png"), help="where to save the figure")
    add(
        "--compile",
        nargs="*",
        metavar="RULE",
        help="in place of the demo, fill the kernel cache, for these rules or for all",
    )
    args = parser.parse_args(argv)
    try:
        if args.compile is None:
            _demo(args.full, args.tasks, args.seed, args.output)
        else:
            print("Compiling the kernels. This can take a minute or two.", flush=True)
            print(f"They are in {compile_kernels(args.compile or None)}")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


def _demo(full: bool, tasks: int, seed: int, output: Path) -> None:
    from matplotlib.figure import Figure

    scenario = data.permuted(data.load("mnist", sample=not full), tasks, seed)
    clothes, _ = data.load("fashion-mnist", sample=not full).test
    source = "MNIST" if full else "the embedded sample of MNIST"
    print(f"MESU learns {tasks} permutations of {source}, one image at a time.", flush=True)
    model = models.BayesianMLP([784, 50, 10], seed=seed)
    result = bayesfly.fit_stream(
        model, scenario, rule="mesu", N=300000, seed=seed, progress=True, evaluate="all"
    )
    known = bayesfly.predict(model, scenario[-1].test[0], seed=seed)
    unknown = bayesfly.predict(model, scenario[-1].transform(clothes), seed=seed)
    accuracy = evaluation.average_accuracy(result)[-1]
    auroc = evaluation.ood_auroc(known.ood_score, unknown.ood_score)
    print(result)
    print(f"Test accuracy over all tasks: {accuracy:.1%}")
    print(f"OOD AUROC against Fashion-MNIST, permuted alike: {auroc:.3f}")
    flagged, alarms = ((part.ood_score > 0.95).mean() for part in (unknown, known))
    print(
        f"An ood_score over 0.95 flags {flagged:.0%} of the clothes, and {alarms:.0%} of the digits"
    )

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    evaluation.plot_accuracy_matrix(result, ax=left).set_title(f"Test accuracy: {accuracy:.1%}")
    evaluation.plot_uncertainty({"digits": known, "Fashion-MNIST": unknown}, "ood_score", ax=right)
    right.set_title(f"OOD AUROC: {auroc:.3f}")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=110)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
