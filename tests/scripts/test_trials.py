"""A seeded slice of the trial suite. ``python -m evaluation.trials`` runs it all."""

import random

from evaluation.trials import registry, runner


def test_a_slice_of_the_trials_passes():
    names = sorted(random.Random(0).sample(sorted(registry.trials()), 100))
    results = list(runner.run(registry.trials, names, seeds=[0]))
    assert len(results) == len(names)
    assert not (failed := [str(result) for result in results if result.failure]), "\n".join(failed)
