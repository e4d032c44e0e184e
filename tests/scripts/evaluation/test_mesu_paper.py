import pytest

import bayesfly
from evaluation.common import images
from evaluation.mesu_paper import animals, cifar_tasks, long_training, permuted_mnist, window
from models import mesu_paper
from tests.helpers import assert_same, python, weights
from tests.scripts.reports import number, table, tiny_run


def test_permuted_mnist_is_learned(tmp_path):
    mesu, _ = tiny_run(permuted_mnist, tmp_path, "--seeds", "1", "--methods", "mesu", "si")
    assert 85 <= number(mesu[4]) <= 95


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


def test_two_dask_workers_give_the_results_of_one_process(tmp_path):
    flags = ["--methods", "mesu", "--seeds", "2"]
    cluster = ["--tiny", "--out", tmp_path / "two", "--dask", "local", "--jobs", "2"]
    python("-m", permuted_mnist.__name__, *flags, *cluster)
    assert tiny_run(permuted_mnist, tmp_path / "one", *flags) == table(tmp_path / "two", "*")


def test_a_short_window_learns_less_than_an_endless_one(tmp_path):
    ((_, short, endless),) = tiny_run(window, tmp_path)
    assert 11 < number(short) < number(endless)


def test_the_best_window_learns(tmp_path):
    (row,) = tiny_run(window, tmp_path, "--best")
    assert 70 <= number(row[2]) <= 92


def test_after_several_epochs_permuted_digits_are_unfamiliar(tmp_path):
    rows = tiny_run(long_training, tmp_path)
    assert len(rows) == 2 and all(number(row[1]) > 85 and number(row[2]) > 0.95 for row in rows)


def test_mesu_forgets_fewer_animals_than_sgd(tmp_path):
    mesu, sgd = tiny_run(animals, tmp_path, "--seeds", "1")
    assert number(mesu[1]) > 45 and number(mesu[2]) > number(sgd[2])


def test_the_cifar_script_tunes_each_rule_and_sets_it_beside_the_paper(tmp_path, monkeypatch):
    def learn(rule, options, tuning=False, **_):
        """A tiny run tries only the first value of the first option."""
        option, values = next(iter(cifar_tasks.GRIDS[rule].items()))
        assert options[option] == values[0]
        return {"accuracies": [0.9 if tuning else 0.1 * len(rule), 0.2]}

    monkeypatch.setattr(cifar_tasks, "learn", learn)
    monkeypatch.setitem(cifar_tasks.PUBLISHED, 2, {"mesu": 12.3})
    assert tiny_run(cifar_tasks, tmp_path) == [["2", "30.0 (12.3)", "50.0", "25.0", "20.0", "30.0"]]


# Under the paper's cap, "hinted" needs thousands of steps.
@pytest.mark.parametrize("rule", [rule for rule in cifar_tasks.GRIDS if rule != "hinted"])
def test_each_rule_learns_a_cifar_task_of_ten_colours(rule, tmp_path):
    for part in ("train", "test"):
        images.paint(tmp_path / "images" / part, list("abcdefghij"), 1)
    source = {"folders": [str(tmp_path / "images")], "cache": str(tmp_path / "cache")}
    options = (cifar_tasks.OPTIONS | {"mesu": mesu_paper.CIFAR_SHORT_MESU})[rule]
    longer, least = (
        (12, 0.3) if rule in ("mesu", "fast-sigma") else (8, 0.7)
    )  # the paper's step is the slowest
    found = cifar_tasks.learn(rule, options, 1, 0, False, False, longer=longer, **source)
    assert found["accuracies"][0] >= least  # chance is 0.1


def test_an_interrupted_cifar_run_goes_on_where_it_stopped(tmp_path, monkeypatch):
    for part in ("train", "test"):
        images.paint(tmp_path / "images" / part, list("abcdefghijk"), 1)
    source = {"folders": [str(tmp_path / "images")], "cache": str(tmp_path / "cache")}
    save, saved = bayesfly.Learner.save, []

    def save_and_stop_once(learner, path, extra):
        save(learner, path, extra)
        saved.append(weights(learner.model))
        if len(saved) == 3:
            raise KeyboardInterrupt

    def run():
        return cifar_tasks.learn("adaptive", {}, 1, 0, False, False, **source)

    monkeypatch.setattr(bayesfly.Learner, "save", save_and_stop_once)
    whole = run()
    with pytest.raises(KeyboardInterrupt):
        run()
    assert run() == whole and len(saved) == 4
    assert_same(saved[3], saved[1])
