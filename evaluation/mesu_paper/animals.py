"""Tell families of animals apart, while each task brings one new species of every family.

The folder holds one folder of images a species. The default families are CIFAR-100's superclasses.
"""

from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

import bayesfly
from bayesfly import data, evaluation
from evaluation.common import backbones, images, report, sweep
from models import mesu_paper

SUPERCLASSES = [
    "aquarium_fish,flatfish,ray,shark",
    "bee,beetle,butterfly,caterpillar",
    "bear,leopard,lion,tiger",
    "crocodile,dinosaur,lizard,snake",
    "hamster,mouse,rabbit,shrew",
]
EPOCHS, TEST_DRAWS, FULL_IMAGES, REDUCED_IMAGES = 5, 100, 720, 250
PUBLISHED = {"mesu": "90 to 94", "sgd": "75 to 83"}


def species_features(
    folder: str, species: list[str], count: int, backbone: str, cache: str, bfloat16: bool
) -> dict[str, np.ndarray]:
    found = data.ImageFolder(folder)
    if missing := [name for name in species if name not in found.classes]:
        raise SystemExit(f"{folder} has no folder for {missing}. It has {found.classes}")
    features = {}
    for name in species:
        rows = np.flatnonzero(found.labels == found.classes.index(name))[:count]
        if len(rows) < 5:
            raise SystemExit(f"{name} has {len(rows)} images, and needs at least 5")
        part = Subset(found, rows.tolist())  # type: ignore[arg-type, var-annotated]
        features[name] = backbones.features(backbone, part, Path(cache), bfloat16)[0]
    return features


def learn(
    rule: str, seed: int, families: list[list[str]], unknown: str, **source: Any
) -> dict[str, Any]:
    """A fifth of each species is held out. The seed also shuffles the order of the species."""
    features = species_features(species=[*np.ravel(families).tolist(), unknown], **source)
    rng, tasks = np.random.default_rng(seed), []
    for species in rng.permuted(families, axis=1).T:
        x = np.concatenate([features[name] for name in species])
        y = np.repeat(range(len(species)), [len(features[name]) for name in species])
        tested = np.arange(len(y)) % 5 == 0
        rows = np.concatenate([rng.permutation(np.flatnonzero(~tested)) for _ in range(EPOCHS)])
        tasks.append(data.Task((x[rows], y[rows]), (x[tested], y[tested])))
    network = mesu_paper.animal_network(rule, x.shape[1], len(families), seed)
    curves = []

    def test(learner: bayesfly.Learner) -> None:
        tests = (task.test for task in tasks)
        curves.append(
            [evaluation.accuracy(learner.predict(x, TEST_DRAWS).probs, y) for x, y in tests]
        )

    options = mesu_paper.ANIMAL_RULES[rule]
    learner = bayesfly.fit_stream(
        network,
        data.Scenario(tasks),
        rule,
        seed=seed,
        evaluate=0,
        callback=test,
        progress=False,
        **options,
    ).learner
    seen = np.concatenate([task.test[0] for task in tasks])
    scores = (learner.predict(x, TEST_DRAWS).novelty for x in (seen, features[unknown]))
    return {"matrix": curves, "auroc": evaluation.ood_auroc(*scores)}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__, seeds=10, full=True)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help="holds one folder a species")
    add("--families", nargs="+", default=SUPERCLASSES, metavar="SPECIES,SPECIES")
    add("--unknown", default="elephant", help="the species that is never learned")
    add("--bfloat16", action="store_true", help=sweep.BFLOAT16)
    args = parser.parse_args(argv)
    families = [family.split(",") for family in args.families]
    if len(families) < 2 or len(set(map(len, families))) > 1 or len(families[0]) < 2:
        parser.error("give two or more families, with equally many species and at least two")
    species = [*np.ravel(families).tolist(), args.unknown]
    if len(set(species)) < len(species):
        parser.error("a species is named twice")
    if args.folder is None and not args.tiny:
        parser.error("name the folder of images")
    folder = args.folder or images.paint(args.out / "painted_animals", species, 5)
    common = {
        "families": families,
        "unknown": args.unknown,
        "folder": str(folder.resolve()),
        "count": FULL_IMAGES if args.full else REDUCED_IMAGES,
        "backbone": backbones.THUMBNAIL if args.tiny else backbones.RESNET,
        "cache": str(args.out / "cache"),
        "bfloat16": args.bfloat16,
    }
    settings = [
        {"rule": rule, "seed": s, **common} for rule in PUBLISHED for s in range(args.seeds)
    ]
    results = sweep.run(learn, settings, "animals", args)

    plot, axes = report.figure(1, 2)
    rows = []
    for ax, rule in zip(axes, PUBLISHED, strict=True):
        runs = sweep.select(results, rule=rule)
        matrices = np.array([run["matrix"] for run in runs])
        after = range(1, matrices.shape[1] + 1)
        ax.plot(after, matrices.mean(axis=0), "o-", label=[f"task {task}" for task in after])
        ax.set(title=f"Accuracy under {rule}", xlabel="after task", xticks=after, ylim=(0, 1))
        forgotten = report.spread(evaluation.backward_transfer(matrix)[-1] for matrix in matrices)
        auroc = report.spread((run["auroc"] for run in runs), 3, 1)
        rows.append(
            [rule, report.spread(matrices[:, -1].mean(axis=1)), forgotten, auroc, PUBLISHED[rule]]
        )
    axes[1].legend()
    header = ["rule", "final accuracy, %", "backward transfer, %", "AUROC", "published accuracy, %"]
    text = f"{report.table(header, rows)}\n\nUp to {common['count']} images a species"
    text += "" if args.full else f" (reduced from {FULL_IMAGES})"
    text += f"; {report.seeds(args.seeds)}."
    if args.families == SUPERCLASSES:
        text += " Stand-in data: five superclasses of CIFAR-100."
    command = "evaluation.mesu_paper.animals FOLDER" + report.flags(args, "full", "bfloat16")
    report.finish(args, "animals", text, command, plot)


if __name__ == "__main__":
    main()
