"""Programs and files of each release, against what that release itself answered."""

import json
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.metrics import r2_score

import bayesfly
from tests.helpers import ROOT
from tests.release import cases
from tests.release.corrected import CORRECTED
from tests.release.improved import IMPROVED

FIXTURES = ROOT / "tests/fixtures"
RELEASES = ("b80cdeb", "b27a5df", "2f47ea6")  # formats 1, 2 and 3
PINNED = {
    release: json.loads((FIXTURES / release / "answers.json").read_text()) for release in RELEASES
}
MERGED_WITHIN = 0.15  # of a probability


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each release, the folder of the files that it stored."""
    found = {release: FIXTURES / release for release in RELEASES}
    for path in FIXTURES.glob("*/stored.tar.xz"):
        folder = found[path.parent.name] = tmp_path_factory.mktemp(path.parent.name)
        cases.unpack(path.parent, folder)
    return found


def each_stored(names, but=()):
    """Run a test on those of these cases that each release has stored."""
    pairs = [(release, name) for release in RELEASES for name in names if name in PINNED[release]]
    return pytest.mark.parametrize(("release", "name"), [p for p in pairs if p not in but])


def loaded(name, load):
    """What ``load()`` returns. It warns once if it merges compartments, and else not at all."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = load()
    messages = [str(w.message) for w in caught if w.category is UserWarning]
    assert ["head='adaptive'" in message for message in messages] == [True] * (name in cases.MERGED)
    return found


def assert_pinned(found, release, name, moment="stored"):
    if name in cases.MERGED:  # one layer cannot give a mixture's probabilities exactly
        expected = PINNED[release][name][moment]
        np.testing.assert_allclose(found["probs"], expected["probs"], atol=MERGED_WITHIN)
        return
    for field, expected in PINNED[release][name][moment].items():
        if field in CORRECTED.get((release, name), ()):
            continue
        if field == "labels":
            assert found[field] == expected
        else:  # other processors round differently
            np.testing.assert_allclose(found[field], expected, rtol=1e-3, atol=2e-5, err_msg=field)


def assert_has_learned(before, after, y):
    assert after != before
    assert all(np.isfinite(values).all() for field, values in after.items() if field != "labels")
    if "labels" in after:
        assert np.mean(after["labels"] == y) > 0.8
    else:
        assert r2_score(y, after["mean"]) > 0.5


@each_stored(cases.LEARNERS)
def test_a_stored_learner_answers_as_it_did_and_goes_on(release, name, folders, tmp_path):
    model = cases.LEARNERS[name][0]() if name in cases.NEED_A_MODEL else None
    learner = loaded(name, lambda: bayesfly.load(folders[release] / f"{name}.safetensors", model))
    learner.save(tmp_path / "again")
    learner = bayesfly.load(tmp_path / "again", model and cases.LEARNERS[name][0]())
    stored = cases.answers(name, learner.model)
    assert_pinned(stored, release, name)
    if name == "converted" and torch.__version__ < "2.14":
        pytest.skip("an older torch draws other dropout masks from the same seed")
    further = cases.answers(name, cases.learn(name, learner, cases.AFTER).model)
    if name in (*cases.ADAPTIVE, *cases.MERGED):
        assert_has_learned(stored, further, cases.targets(name)[cases.ASKED])
    else:
        assert_pinned(further, release, name, "further")


@each_stored(
    [name for name in cases.LEARNERS if name not in (*cases.ADAPTIVE, *cases.MERGED)], but=IMPROVED
)
def test_a_seeded_run_gives_the_released_numbers(release, name):
    if name == "converted" and torch.__version__ < "2.14":
        pytest.skip("an older torch draws other dropout masks from the same seed")
    assert_pinned(cases.answers(name, cases.trained(name).model), release, name)


@each_stored(cases.STATE_DICTS)
def test_a_stored_state_dict_loads_strictly_and_answers_as_it_did(release, name, folders):
    model = cases.LEARNERS[name][0]()
    tensors = safetensors.torch.load_file(folders[release] / f"{name}.state_dict")
    loaded(name, lambda: model.load_state_dict(tensors, strict=True))
    assert_pinned(cases.answers(name, model), release, name)


@each_stored([*cases.ESTIMATORS, *cases.SAVED_AGAIN])
def test_a_stored_estimator_answers_as_it_did_and_goes_on(release, name, folders, tmp_path):
    stored, table = folders[release] / f"{name}.safetensors", cases.table_of(name)
    first = loaded(name, lambda: bayesfly.load(stored))
    first.save(tmp_path / "again")
    for estimator in (first, bayesfly.load(tmp_path / "again")):
        before = cases.estimator_answers(name, estimator)
        assert_pinned(before, release, name)
        estimator.partial_fit(table.x[table.after], table.y[table.after])
        assert_has_learned(before, cases.estimator_answers(name, estimator), table.y[table.asked])
