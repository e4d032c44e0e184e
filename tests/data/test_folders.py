import sys

import numpy as np
import pytest
from PIL import Image

from bayesfly import data


@pytest.fixture
def root(tmp_path):
    for split, names in (("train", "abc"), ("test", "bc")):
        for name in names:
            (folder := tmp_path / split / name / "deeper").mkdir(parents=True)
            for mode, file in (("RGB", "../1.JPG"), ("L", "../2.png"), ("RGBA", "3.PNG")):
                Image.new("L", (6, 4), ord(name)).convert(mode).save(folder / file)
            for file in ("notes.txt", "scan.pdf", "._1.JPG"):
                (folder / file).write_text("no image")
    (tmp_path / "train/.thumbnails").mkdir()
    (tmp_path / "train/.thumbnails/x.png").write_text("hidden")
    (tmp_path / "train/stray.png").write_text("in no class")
    return tmp_path


def test_labels_match_by_name_and_every_mode_becomes_rgb(root):
    train = data.ImageFolder(root / "train", np.asarray)
    test = data.ImageFolder(str(root / "test"), np.asarray, classes=train.classes)
    assert (train.classes, len(train), test.labels.tolist()) == (list("abc"), 9, [1] * 3 + [2] * 3)
    for pixels, label in [*train, *test]:
        np.testing.assert_allclose(pixels, np.full((4, 6, 3), ord("abc"[label])), atol=1)


def test_images_are_upright_and_on_white(tmp_path):
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[274] = 6  # turned by a quarter
    Image.new("RGB", (6, 4)).save(tmp_path / "a/1.jpg", exif=exif)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "a/2.png")
    (turned, _), (clear, _) = data.ImageFolder(tmp_path)
    assert turned.size == (4, 6) and clear.getpixel((0, 0)) == (255, 255, 255)


def test_sixteen_bit_grey_keeps_its_shade(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "a/1.png")
    assert data.ImageFolder(tmp_path)[0][0].getpixel((0, 0)) == (100, 100, 100)


def test_faults_are_named(root):
    with pytest.raises(ValueError, match=r"the classes \['a'\]"):
        data.ImageFolder(root / "train", classes=["b", "c"])
    with pytest.raises(ValueError, match="holds no images"):
        data.ImageFolder(root / "train/a/deeper")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        data.ImageFolder(root / "nowhere")
    (root / "test/b/broken.jpg").write_text("?")
    with pytest.raises(ValueError, match="broken.jpg cannot be read"):
        list(data.ImageFolder(root / "test"))


def test_deep_images_are_right_or_named_and_other_files_are_passed_over(tmp_path):
    (folder := tmp_path / "a").mkdir()
    ramp = np.linspace(0, 1, 16).reshape(4, 4)
    (folder / "0.pgm").write_bytes(b"P5 4 4 65535\n" + (65535 * ramp).astype(">u2").tobytes())
    Image.fromarray(ramp.astype(np.float32)).save(folder / "1.tiff")
    Image.fromarray((1e6 * ramp).astype(np.int32)).save(folder / "2.tiff")
    Image.fromarray((900 * ramp).astype(np.float32)).save(folder / "3.tiff")
    for name in ("features.h5", "weather.grib", "clip.mpg"):
        (folder / name).write_bytes(b"not an image")
    images = data.ImageFolder(tmp_path)
    assert len(images) == 4
    for index in (0, 1):
        np.testing.assert_allclose(np.asarray(images[index][0])[..., 0], 255 * ramp, atol=1)
    for index in (2, 3):
        with pytest.raises(ValueError, match=f"{index}.tiff cannot be read.*which value is white"):
            images[index]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_links_are_followed_unless_they_lead_in_a_circle(root):
    (root / "test/a").symlink_to(root / "train/a")
    (root / "test/b/more").symlink_to(root / "train/b")
    (root / "test/c/back").symlink_to(root / "test/c")
    assert np.bincount(data.ImageFolder(root / "test").labels).tolist() == [3, 6, 3]
