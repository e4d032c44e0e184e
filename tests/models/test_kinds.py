"""Layers that `bayesianize` converts on request, and networks that it has to take as they come."""

import copy
import logging
import pickle

import pytest
import torch
from pyro.infer import Predictive
from torch import nn
from torch.nn.utils import parametrizations, prune

import bayesfly
from bayesfly import Learner, fit_stream, inference, models
from tests.helpers import assert_same, blobs


class Around(nn.Module):
    """One layer, however it is called, with its first two outputs as the logits."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        out = (
            self.layer(x, x, x) if isinstance(self.layer, nn.MultiheadAttention) else self.layer(x)
        )
        return (out[0] if isinstance(out, tuple) else out).flatten(1)[:, -2:]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(3))

    def forward(self, x):
        return x * self.gain


LAYERS = {  # how to build one, and the shape of a sample. None stands for three tokens.
    "conv1d": (lambda: nn.Conv1d(2, 4, 3, padding=1, padding_mode="circular", groups=2), (2, 5)),
    "conv3d": (lambda: nn.Conv3d(1, 2, 2, bias=False), (1, 3, 3, 3)),
    "transposed1d": (lambda: nn.ConvTranspose1d(2, 3, 3, 2), (2, 4)),
    "transposed2d": (lambda: nn.ConvTranspose2d(2, 2, 2), (2, 3, 3)),
    "embedding": (lambda: nn.Embedding(6, 4, padding_idx=0), None),
    "sparse embedding": (lambda: nn.Embedding(6, 4, sparse=True), None),
    "bag": (lambda: nn.EmbeddingBag(6, 4), None),
    "lstm": (lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), (4, 3)),
    "gru": (lambda: nn.GRU(3, 4, batch_first=True), (4, 3)),
    "cell": (lambda: nn.LSTMCell(3, 4), (3,)),
    "attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), (3, 4)),
    "a user's own": (Scale, (3,)),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def case(name, **options):
    build, shape = LAYERS[name]
    x = torch.randint(6, (8, 3)) if shape is None else torch.randn(8, *shape)
    original = Around(build())
    model = models.bayesianize(original, kinds=["all", Scale], **options)
    return original, model, x, torch.arange(8) % 2


@every_layer
def test_it_computes_what_the_original_does_on_a_draw_of_its_weights(name):
    original, model, x, _ = case(name, sigma=0.1, sampling="weights")
    assert set(models.gaussians(model)) == set(dict(original.named_parameters()))
    torch.testing.assert_close(model.eval()(x), original(x))
    with models.sampling():
        found = model(x)
        drawn = {}
        for path in models.gaussians(model):
            owner, _, attribute = path.rpartition(".")
            drawn[path] = getattr(model.get_submodule(owner), attribute)
    torch.testing.assert_close(found, torch.func.functional_call(original, drawn, x))
    assert not torch.allclose(found, original(x))


@every_layer
def test_it_learns_resumes_and_comes_back(name, tmp_path):
    original, model, x, y = case(name)
    learner = Learner(model, batch_size=4, seed=0)
    learner.fit((x, y))
    learner.save(tmp_path / "file")
    resumed = bayesfly.load(tmp_path / "file", model=case(name)[1])
    for other in (resumed, pickle.loads(pickle.dumps(learner)), copy.deepcopy(learner), learner):
        other.fit((x, y), epochs=8)
        assert_same(other.model, resumed.model)
    back = models.to_deterministic(model.eval())
    assert type(back.layer) is type(original.layer) and not models.gaussians(back)
    assert list(back.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(back(x), model(x))
    assert nn.functional.cross_entropy(back(x), y) < nn.functional.cross_entropy(original(x), y)
    assert bayesfly.predict(model, x).epistemic.max() > 0


@every_layer
def test_it_trains_in_a_users_loop_and_goes_to_pyro(name):
    _, model, x, y = case(name)
    start = copy.deepcopy(model)
    optimizer = inference.MESUOptimizer(model, reduction="mean", batch_size=8, adaptive=False)
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    new, old = (next(iter(models.gaussians(m).values())) for m in (model, start))
    assert not torch.equal(new.mu, old.mu) and not torch.equal(new.sigma, old.sigma)
    pyro_model, guide = inference.to_pyro(model)
    outputs = Predictive(pyro_model, guide=guide, num_samples=3)(x)["output"].reshape(3, 8, 2)
    assert outputs.std(0).max() > 0


def test_kinds_adds_to_the_usual_ones_and_ties_hold():
    network = nn.ModuleDict(
        {"embed": nn.Embedding(7, 4), "gru": nn.GRU(4, 4), "out": nn.Linear(4, 7, bias=False)}
    )
    network.out.weight = network.embed.weight
    assert list(models.gaussians(models.bayesianize(network))) == ["out.weight"]
    model = models.bayesianize(network, kinds=nn.Embedding)
    assert list(models.gaussians(model)) == ["embed.weight"]
    with models.sampling():
        assert model.embed.weight is model.out.weight is not model.embed.posterior.weight.mu
    back = models.to_deterministic(model)
    assert back.embed.weight is back.out.weight
    again = models.bayesianize(model, include="gru", kinds="recurrent")
    assert len(models.gaussians(again)) == 5
    for wrong in ("lstm", nn.GRU(1, 1), 3, [int]):
        with pytest.raises(ValueError, match="classes of layer.*'recurrent'"):
            models.bayesianize(network, kinds=wrong)


def test_a_padding_token_stays_zero_and_a_layer_called_alone_samples():
    model = models.bayesianize(Around(nn.Embedding(3, 4, padding_idx=1)), kinds="embedding")
    first, second = (model.layer(torch.arange(3)) for _ in range(2))
    assert not first[1].any() and (first[0] != second[0]).all()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
    ],
)
def test_a_layer_with_computed_weights_is_left_and_named(wrap, caplog):
    network = nn.Sequential(wrap(nn.Linear(5, 8)), nn.ReLU(), nn.Linear(8, 3))
    x, y = map(torch.tensor, blobs(400))
    network(x)
    with caplog.at_level(logging.WARNING, "bayesfly"):
        model = models.bayesianize(network, kinds="all")
    assert "0 (weights computed by weight_norm" in caplog.text
    torch.testing.assert_close(model.eval()(x), network.eval()(x))
    fit_stream(model.train(), (x, y), batch_size=8)
    assert (models.to_deterministic(model)(x).argmax(1) == y).float().mean() > 0.95
    assert inference.to_pyro(model).model(x).shape == (400,)


def test_a_fresh_hugging_face_classifier_learns():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=20, num_hidden_layers=2, num_labels=3, max_position_embeddings=5, **sizes
    )
    model = models.bayesianize(transformers.BertForSequenceClassification(config))
    tokens, y = torch.randint(3, 20, (4200, 5)), torch.randint(3, (4200,))
    tokens[torch.arange(4200), torch.randint(5, (4200,))] = y
    fit_stream(model, ({"input_ids": tokens[200:]}, y[200:]), batch_size=25, seed=0)
    labels = bayesfly.predict(model, {"input_ids": tokens[:200]}, 4).labels
    assert (labels == y[:200].numpy()).mean() > 0.95
