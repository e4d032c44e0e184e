"""Every experiment and measurement at a tiny scale. Times are never judged here."""

import importlib
import re

import pytest

from evaluation.common import sweep
from evaluation.mesu_paper import permuted_mnist
from tests.helpers import ROOT, python

# For each script: a report that it writes, and the number of rows in that report's tables. Then one
# figure that shows that it did its work: its row and column, and the range in which it has to lie.
SCRIPTS = {
    "evaluation.mesu_paper.permuted_mnist --seeds 1 --methods mesu si": (
        "permuted_mnist",
        2,
        (0, 4, 85, 95),
    ),
    "evaluation.networks.defaults --seeds 1": ("defaults", 7, (0, 3, 55, 90)),
    "evaluation.heads.mnist --seeds 1": ("heads_mnist", 8, (0, 3, 78, 92)),
    "evaluation.heads.cifar --seeds 1": ("heads_cifar", 6, (3, 2, 90, 100)),
    "evaluation.heads.rules": ("fly_rules", 5, (0, 4, 45, 70)),
    "evaluation.fly_paper.odours --seeds 1": ("odours", 7, (5, 1, 50, 80)),
    "evaluation.uncertainty.few_labels --seeds 1": ("few_labels", 2, (0, 1, 55, 80)),
    "evaluation.mesu_paper.long_training": ("long_training", 2, (0, 1, 50, 95)),
    "evaluation.mesu_paper.window": ("window", 1, (0, 2, 11, 40)),
    "evaluation.mesu_paper.window --best": ("window_best", 1, (0, 2, 70, 92)),
    "evaluation.mesu_paper.animals --seeds 1": ("animals", 2, (0, 1, 35, 100)),
    "evaluation.mesu_paper.cifar_tasks": ("cifar_tasks", 1, (0, 1, 5, 70)),
    "evaluation.fly_paper.extract vtab": ("extract", 2, (0, 2, 432, 432)),
    "evaluation.fly_paper.image_classes --seeds 1": ("image_classes_cifar100", 8, (7, 5, 75, 95)),
    "evaluation.fly_paper.plasticity": ("plasticity", 14, (0, 5, 30, 45)),
    "evaluation.fly_paper.supplement --parts plasticity": (
        "supplement_plasticity_cifar100",
        6,
        (1, 2, 30, 50),
    ),
    "evaluation.fly_paper.supplement --parts multilayer": (
        "supplement_multilayer_cifar100",
        7,
        (2, 1, 25, 45),
    ),
    "evaluation.fly_paper.supplement --parts imbalance": (
        "supplement_imbalance_cifar100",
        2,
        (0, 9, 70, 90),
    ),
    "inference.speed.__main__": ("speed_mesu", 7, (1, 2, 1, 1)),
    "inference.robustness.memory": ("memory", 4, (0, 1, 100, 10_000)),
    "inference.robustness.endurance": ("endurance", 5, (4, 1, 2, 8)),
    "inference.robustness.checkpoint_faults": ("checkpoint_faults", 3, (1, 1, 4, 4)),
    "inference.quality.posterior": ("posterior_quality", 8, (6, 5, 85, 93)),
}


def tiny_table(command, name, folder):
    module, *flags = command.split()
    importlib.import_module(module).main([*flags, "--tiny", "--out", str(folder)])
    text = (folder / f"{name}.md").read_text(encoding="utf-8")
    assert "nan" not in text and "Tiny run" in text
    return [row.split("|")[1:-1] for row in re.findall(r"^\|.*", text, re.MULTILINE)[2:]]


@pytest.mark.parametrize("command", SCRIPTS)
def test_a_tiny_run_reports_a_sound_figure(command, tmp_path):
    name, rows, (row, column, least, most) = SCRIPTS[command]
    table = tiny_table(command, name, tmp_path)
    figure = re.search(r"\d[\d.]*", table[row][column].replace(",", ""))[0]
    assert len(table) == rows and least <= float(figure) <= most, table


def test_the_service_learns_every_label_once_across_a_restart(tmp_path):
    sent, learned, waiting, _ = tiny_table(
        "inference.robustness.service_load", "service_load", tmp_path
    )
    assert sent[1] == learned[1] != " 0, 0, 0 " and int(waiting[1]) == 0


def test_a_diverged_seed_is_named_and_left_out(tmp_path, monkeypatch):
    build = permuted_mnist.mnist_network

    def exploding(rule, seed, width):
        network = build(rule, seed, width)
        for weight in network.parameters():
            weight.data *= 1e20**seed
        return network

    monkeypatch.setattr(permuted_mnist, "mnist_network", exploding)
    flags = ["--tiny", "--seeds", "2", "--methods", "ewc-stream"]
    permuted_mnist.main([*flags, "--out", str(tmp_path)])
    text = (tmp_path / "permuted_mnist.md").read_text(encoding="utf-8")
    assert "| ewc-stream | 1 |" in text and "seed 1 diverged in task 1." in text


def test_no_script_is_left_out():
    files = [
        path for folder in ("evaluation", "inference") for path in (ROOT / folder).rglob("*.py")
    ]
    scripts = [p for p in files if p.stem == "__main__" or '"__main__"' in p.read_text("utf-8")]
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests/scripts").glob("*.py"))
    names = {p.parent.name if p.stem == "__main__" else p.stem for p in scripts}
    named = re.findall(r"(?:evaluation|inference)\.([\w,. ]+)", tests)
    assert len(names) > 20 and names <= set(re.findall(r"\w+", " ".join(named)))


def test_a_sweep_keeps_what_finished_and_resumes(tmp_path):
    args, calls = sweep.sweep_parser("").parse_args(["--out", str(tmp_path)]), []

    def job(n):
        calls.append(n)
        if calls == [0, 1, 2]:
            raise KeyboardInterrupt
        return {"square": n * n}

    settings = [{"n": n} for n in range(4)]
    with pytest.raises(KeyboardInterrupt):
        sweep.run(job, settings, "squares", args)
    assert [result["square"] for result in sweep.run(job, settings, "squares", args)] == [
        0,
        1,
        4,
        9,
    ]
    assert calls == [0, 1, 2, 2, 3]


def test_two_dask_workers_give_the_results_of_one_process(tmp_path):
    command = [
        "-m",
        "evaluation.mesu_paper.permuted_mnist",
        "--tiny",
        "--methods",
        "mesu",
        "--seeds",
        "2",
        "--out",
    ]
    python(*command, tmp_path / "one")
    python(*command, tmp_path / "two", "--dask", "local", "--jobs", "2")
    one, two = ((tmp_path / name / "permuted_mnist.md").read_bytes() for name in ("one", "two"))
    assert one == two
