"""Programs and files of the release b80cdeb, against what that release itself answered."""

import functools
import importlib
import json

import numpy as np
import pytest
import safetensors.torch
import torch

import bayesfly
from tests.helpers import ROOT
from tests.release import cases
from tests.release.corrected import CORRECTED
from tests.release.improved import IMPROVED

FOLDER = ROOT / "tests/fixtures/b80cdeb"
PINNED = json.loads((FOLDER / "answers.json").read_text())
RELEASED = json.loads((FOLDER / "names.json").read_text())


def assert_pinned(found, name, moment):
    for field, expected in PINNED[name][moment].items():
        if field in CORRECTED.get(name, ()):
            continue
        if field == "labels":
            assert found[field] == expected
        else:  # other processors round differently
            np.testing.assert_allclose(found[field], expected, rtol=1e-3, atol=2e-5, err_msg=field)


@pytest.mark.parametrize("name", cases.LEARNERS)
def test_a_stored_learner_answers_and_goes_on_as_it_did(name):
    learner = bayesfly.load(FOLDER / f"{name}.safetensors")
    assert_pinned(cases.answers(name, learner.model), name, "stored")
    if name == "converted" and torch.__version__ < "2.14":
        pytest.skip("an older torch draws other dropout masks from the same seed")
    cases.learn(name, learner, cases.AFTER)
    assert_pinned(cases.answers(name, learner.model), name, "further")


@pytest.mark.parametrize("name", [name for name in cases.LEARNERS if name not in IMPROVED])
def test_a_seeded_run_gives_the_released_numbers(name):
    assert_pinned(cases.answers(name, cases.trained(name).model), name, "stored")


@pytest.mark.parametrize("name", cases.STATE_DICTS)
def test_a_stored_state_dict_loads_strictly_and_answers_as_it_did(name):
    model = cases.LEARNERS[name][0]()
    model.load_state_dict(safetensors.torch.load_file(FOLDER / f"{name}.state_dict"), strict=True)
    assert_pinned(cases.answers(name, model), name, "stored")


@pytest.mark.parametrize("name", cases.ESTIMATORS)
def test_a_stored_estimator_answers_and_goes_on_as_it_did(name, tmp_path):
    bayesfly.load(FOLDER / f"{name}.safetensors").save(tmp_path / "again")
    for path in (FOLDER / f"{name}.safetensors", tmp_path / "again"):
        estimator = bayesfly.load(path)
        assert_pinned(cases.estimator_answers(estimator), name, "stored")
        estimator.partial_fit(cases.FRAME[cases.AFTER], cases.NAMES[cases.AFTER])
        assert_pinned(cases.estimator_answers(estimator), name, "further")


def test_every_released_name_still_takes_its_arguments():
    def positional(parameters):
        return [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]

    def required(parameters):
        return {name for name, kind, needed in parameters if needed and not kind.startswith("VAR")}

    assert len(RELEASED) > 300
    for path, then in RELEASED.items():
        module, _, name = path.partition(":")
        thing = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        now = cases.parameters(thing)
        if then:
            assert positional(now)[: len(positional(then))] == positional(then), path
            assert {name for name, *_ in then} <= {name for name, *_ in now}, path
            assert required(now) <= required(then), path
