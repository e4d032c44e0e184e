import gzip
import hashlib
from pathlib import Path

import numpy as np
import pytest
import torchvision

from bayesfly import data
from bayesfly.data import images

PIXELS = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)


def write(root, folder="MNIST", spell=str, zipped=False):
    raw = root / spell(folder) / "raw"
    raw.mkdir(parents=True)
    for name in images._FILES:
        array = PIXELS if "images" in name else np.arange(6, dtype=np.uint8)
        content = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )
        (raw / spell(name + ".gz" * zipped)).write_bytes(
            gzip.compress(content) if zipped else content
        )
    return raw


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def fail(*args, **kwargs):
        raise RuntimeError("no route")

    monkeypatch.setattr(images.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(torchvision.datasets, "MNIST", fail)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_the_sample_is_standardised_and_balanced(name):
    (x, y), (x_test, _) = data.load(name, sample=True)
    assert (x.dtype, y.dtype, x_test.shape) == (np.float32, np.int64, (1000, 1, 28, 28))
    assert abs(x.mean()) < 1e-4 and x.std() == pytest.approx(1, abs=1e-4)
    assert len(set(np.bincount(y))) == 1 and len(set(y[:40])) > 7


@pytest.mark.parametrize("options", [{}, {"zipped": True}, {"zipped": True, "spell": str.upper}])
def test_files_are_read_in_any_spelling_and_never_written(tmp_path, monkeypatch, options):
    raw = write(tmp_path, **options)
    before = sorted(tmp_path.rglob("*"))
    raw.chmod(0o555)
    monkeypatch.setenv("BAYESFLY_DATA", str(tmp_path))
    x, y = data.load("MNIST", root=tmp_path / "elsewhere").test
    np.testing.assert_allclose(x[:, 0], (PIXELS - PIXELS.mean()) / PIXELS.std(), atol=1e-6)
    assert y.tolist() == list(range(6)) and sorted(tmp_path.rglob("*")) == before


def test_without_files_or_network_the_error_says_what_goes_where(tmp_path):
    with pytest.raises(FileNotFoundError, match="no route.*train-images-idx3-ubyte.*MNIST.raw"):
        data.load("mnist", tmp_path)


def test_a_download_goes_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets, "MNIST", lambda root, download: write(Path(root)))
    assert len(data.load("mnist", tmp_path / "mine").train[1]) == 6
    assert [path.name for path in tmp_path.glob("*/*")] == ["MNIST"] and not (
        tmp_path / "mine"
    ).exists()


def test_an_interrupted_download_leaves_nothing(tmp_path, monkeypatch):
    def interrupted(root, download):
        write(Path(root))
        raise KeyboardInterrupt

    monkeypatch.setattr(torchvision.datasets, "MNIST", interrupted)
    with pytest.raises(KeyboardInterrupt):
        data.load("mnist")
    assert list((tmp_path / "cache").iterdir()) == []


def test_mnist_files_in_the_fashion_folder_are_detected(tmp_path, monkeypatch):
    raw = write(tmp_path, "FashionMNIST")
    digests = tuple(
        hashlib.md5((raw / name).read_bytes()).hexdigest()[:12] for name in images._FILES
    )
    monkeypatch.setitem(images._SOURCES, "mnist", images._Source("MNIST", digests))
    with pytest.raises(ValueError, match="belongs to mnist, not to fashion-mnist"):
        data.load("fashion-mnist", tmp_path)


DAMAGE = {
    "cut": lambda content: content[:-9],
    "empty": lambda content: b"",
    "a web page": lambda content: b"<html>Not found</html>",
    "another type": lambda content: content[:2] + b"\x09" + content[3:],
    "no type": lambda content: content[:2] + b"\x0a" + content[3:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("zipped", [False, True])
def test_a_damaged_file_is_named(tmp_path, zipped, damage):
    path = next(write(tmp_path, zipped=zipped).glob("t10k-images*"))
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(ValueError, match="t10k-images.* is damaged"):
        data.load("mnist", tmp_path)
