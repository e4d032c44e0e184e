"""Small folders of images, in the layouts of CUB-200 and VTAB."""

from evaluation.common import images

BIRDS = [f"{number:03}.Bird_{number}" for number in range(1, 11)]


def cub(root, newline="\n", mark=""):
    images.paint(root / "images", BIRDS, 4)
    files = [f"{bird}/{index}.png" for bird in BIRDS for index in range(4)][::-1]
    flags = [int(not file.endswith("/0.png")) for file in files]
    for name, column in (("images.txt", files), ("train_test_split.txt", flags)):
        lines = (f"{number} {value}{newline}" for number, value in enumerate(column, 1))
        (root / name).write_bytes((mark + "".join(lines)).encode())
    return root


def vtab(root):
    images.paint(root / "Train", BIRDS, 3)
    images.paint(root / "TEST", BIRDS, 1)
    return root
