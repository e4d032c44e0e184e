"""Every experiment and measurement at a tiny scale. Times are never judged here."""

import importlib
import re

import pytest

from evaluation import permuted_mnist, sweep
from tests.helpers import ROOT, python

# For each script: a report that it writes, and the number of rows in that report's tables.
SCRIPTS = {
    "evaluation.permuted_mnist --seeds 1 --methods mesu si": ("permuted_mnist", 2),
    "evaluation.defaults --seeds 1": ("defaults", 7),
    "evaluation.heads_mnist --seeds 1": ("heads_mnist", 9),
    "evaluation.heads_cifar --seeds 1": ("heads_cifar", 6),
    "evaluation.fly_rules": ("fly_rules", 5),
    "evaluation.odours --seeds 1": ("odours", 7),
    "evaluation.long_training": ("long_training", 2),
    "evaluation.window": ("window", 1),
    "evaluation.animals --seeds 1": ("animals", 2),
    "evaluation.cifar_tasks": ("cifar_tasks", 1),
    "evaluation.extract vtab": ("extract", 2),
    "evaluation.image_classes --seeds 1": ("image_classes_cifar100", 8),
    "evaluation.plasticity": ("plasticity", 14),
    "evaluation.supplement --parts plasticity": ("supplement_plasticity_cifar100", 6),
    "evaluation.supplement --parts multilayer": ("supplement_multilayer_cifar100", 7),
    "evaluation.supplement --parts imbalance": ("supplement_imbalance_cifar100", 2),
    "inference.speed": ("speed_mesu", 6),
    "inference.memory": ("memory", 4),
    "inference.endurance": ("endurance", 5),
    "inference.checkpoint_faults": ("checkpoint_faults", 2),
    "inference.posterior_quality": ("posterior_quality", 8),
}


@pytest.mark.parametrize("command", SCRIPTS)
def test_a_tiny_run_writes_a_whole_report(command, tmp_path):
    (module, *flags), (name, rows) = command.split(), SCRIPTS[command]
    importlib.import_module(module).main([*flags, "--tiny", "--out", str(tmp_path)])
    text = (tmp_path / f"{name}.md").read_text(encoding="utf-8")
    table = re.findall(r"^\|.*", text, re.MULTILINE)
    assert len(table) == rows + 2 and all(re.search(r"\d", row) for row in table[2:])
    assert "nan" not in text and "Tiny run" in text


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
        path for folder in ("evaluation", "inference") for path in (ROOT / folder).glob("*.py")
    ]
    scripts = {f"{p.parent.name}.{p.stem}" for p in files if "__main__" in p.read_text("utf-8")}
    assert scripts == {command.split()[0] for command in SCRIPTS}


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
        "evaluation.permuted_mnist",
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
