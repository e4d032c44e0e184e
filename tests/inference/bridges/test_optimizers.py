import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from bayesfly import fit_stream
from bayesfly.inference import FOOVBOptimizer, MESUOptimizer, step_seed
from tests.helpers import assert_same, blobs, differs, mlp, python, weights

X, Y = map(torch.tensor, blobs(48))


def network(**options):
    return nn.Sequential(*mlp(**options), nn.LayerNorm(3))


def loop(model, optimizer, steps=range(12), reduction="mean", rows=slice(None)):
    for step in steps:
        x, y = X[4 * step : 4 * step + 4][rows], Y[4 * step : 4 * step + 4][rows]

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y, reduction=reduction)
            loss.backward()
            return loss

        torch.manual_seed(step_seed(7, step))
        assert optimizer.step(closure) > 0


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize(
    ("kind", "rule", "options"),
    [(MESUOptimizer, "mesu", {"N": 3000}), (FOOVBOptimizer, "foo-vb", {})],
)
def test_a_hand_written_loop_matches_the_learner(kind, rule, options, reduction):
    ours, theirs = network(), network()
    fit_stream(ours, (X, Y), rule, batch_size=4, samples=1, seed=7, **options)
    loop(
        theirs,
        kind(theirs.parameters(), reduction=reduction, batch_size=4, **options),
        reduction=reduction,
    )
    assert_same(ours, theirs, 1e-5)
    assert differs(theirs, network())


def test_state_dicts_and_copies_carry_the_forgetting_clock():
    whole, first = network(), network()
    loop(whole, MESUOptimizer(whole, reduction="mean", batch_size=4, N=4096))
    optimizer = MESUOptimizer(first, reduction="mean", batch_size=4, N=4096)
    loop(first, optimizer, range(5))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    second = copy.deepcopy(first)
    loaded = MESUOptimizer(second, reduction="sum", batch_size=1)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for model, resumed in ((second, loaded), copy.deepcopy((first, optimizer))):
        loop(model, resumed, range(5, 12))
        assert_same(model, whole)


def test_groups_have_their_own_options_and_schedulers_work():
    model, start = mlp(), mlp()
    groups = [{"params": model[0], "lr_mu": 0.0}, {"params": model[2].parameters()}]
    optimizer = FOOVBOptimizer(groups, reduction="mean", batch_size=4)
    loop(model, optimizer)
    assert torch.equal(model[0].weight, start[0].weight) and differs(model[2], start[2])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.0)
    before = weights(model)
    loop(model, optimizer)
    assert_same(model, before)


def test_mistakes_are_named_and_change_nothing():
    model, usual = mlp(), {"reduction": "mean", "batch_size": 4}
    for params, options, message in [
        (nn.Linear(2, 2), {}, "bayesianize"),
        (model, {"reduction": "avg"}, "'sum', 'mean'"),
        (model, {"momentum": 0.9}, "unknown option 'momentum'"),
        ([model[0].posterior.weight.mu], {}, "same group"),
    ]:
        with pytest.raises(ValueError, match=message):
            MESUOptimizer(params, **usual | options)
    model(X * torch.nan).sum().backward()
    with pytest.raises(ValueError, match="NaN"):
        MESUOptimizer(model, **usual).step()
    assert_same(model, mlp())


@pytest.mark.filterwarnings("ignore")
def test_it_runs_under_lightning(tmp_path):
    import lightning

    class Wrapped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            torch.manual_seed(step_seed(7, self.global_step))
            return cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return MESUOptimizer(self.parameters(), reduction="mean", batch_size=4, N=100)

    module, expected = Wrapped(), network()
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, default_root_dir=tmp_path
    )
    trainer.fit(
        module, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), batch_size=4)
    )
    loop(expected, MESUOptimizer(expected, reduction="mean", batch_size=4, N=100))
    assert_same(module.network, expected)


def test_two_processes_match_one_on_the_joined_batch(tmp_path):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    python(
        *launch,
        f"--master-port={port}",
        "-m",
        "tests.inference.bridges.test_optimizers",
        tmp_path / "out",
    )
    expected = network(sampling="weights")
    loop(expected, MESUOptimizer(expected, reduction="mean", batch_size=4, N=100))
    assert_same(torch.load(tmp_path / "out"), expected, 1e-4)


if __name__ == "__main__":
    import os
    import sys

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    shared = nn.parallel.DistributedDataParallel(network(sampling="weights"))
    loop(
        shared,
        MESUOptimizer(shared, reduction="mean", batch_size=4, N=100),
        rows=slice(rank, None, 2),
    )
    if rank == 0:
        torch.save(shared.module.state_dict(), sys.argv[1])
    torch.distributed.destroy_process_group()
