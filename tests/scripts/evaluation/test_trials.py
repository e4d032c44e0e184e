"""A seeded slice of the trial suite. ``python -m evaluation.trials`` runs it all."""

import random
from functools import partial

from evaluation.trials import __main__ as trials
from evaluation.trials import registry, runner
from tests.scripts.evaluation.little_registry import little_registry


def test_a_slice_of_the_trials_passes():
    names = sorted(random.Random(0).sample(sorted(registry.trials()), 100))
    results = list(runner.run(registry.trials, names, seeds=[0]))
    assert len(results) == len(names)
    assert not (failed := [str(result) for result in results if result.failure]), "\n".join(failed)


def test_the_command_reports_every_failure_and_outlives_a_crash(monkeypatch, capsys):
    monkeypatch.setattr(registry, "trials", little_registry)
    assert trials.main(["--seeds", "7", "--verbose"]) == 1
    lines = capsys.readouterr().out.splitlines()[1:]
    expected = [
        "ok passes seed 7",
        "FAIL fails seed 7: measured 7",
        "FAIL raises seed 7: KeyError",
        "FAIL overflows seed 7: RuntimeWarning",
        "FAIL crashes seed 7: the interpreter crashed",
        "ok follows seed 7",
        "4 failed and 2 passed",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_the_command_runs_only_the_trials_that_match(monkeypatch, capsys):
    def run(registry, names, seeds):
        return (result for name in names for result in map(partial(attempt, name), seeds))

    attempt = partial(runner.attempt, little_registry)
    monkeypatch.setattr(registry, "trials", little_registry)
    monkeypatch.setattr(runner, "run", run)
    assert trials.main(["-k", "pass|follow"]) == 0
    assert "0 failed and 10 passed" in capsys.readouterr().out
