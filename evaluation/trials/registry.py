"""Every trial by its name. A new family is a module with a ``trials`` function, entered here."""

from functools import cache

from evaluation.trials.networks import equivalence as network_equivalence
from evaluation.trials.networks import uncertainty
from evaluation.trials.runner import Trial
from evaluation.trials.tables import accuracy, calibration, corners, equivalence, refusals

FAMILIES = (accuracy, calibration, equivalence, refusals, corners, network_equivalence, uncertainty)


@cache
def trials() -> dict[str, Trial]:
    found: dict[str, Trial] = {}
    for family in FAMILIES:
        for name, trial in family.trials():
            if found.setdefault(name, trial) is not trial:
                raise ValueError(f"two trials are named {name}")
    return found
