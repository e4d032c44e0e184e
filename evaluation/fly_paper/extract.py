"""Write the ViT-B/16 features of CIFAR-100, CUB-200 or VTAB to OUT/NAME-vit.npz.

It uses a GPU if there is one. Run it again after an interruption, and it goes on where it was.
"""

from pathlib import Path

import numpy as np

from evaluation.common import backbones, images, report, sweep
from models.fly_paper import IMAGE_SETS


def main(argv: list[str] | None = None) -> None:
    parser = sweep.parser(__doc__)
    parser.add_argument("name", choices=IMAGE_SETS)
    parser.add_argument("folder", type=Path, nargs="?", help="the data set's images")
    parser.add_argument("--bfloat16", action="store_true", help=sweep.BFLOAT16)
    args = parser.parse_args(argv)
    if args.folder is None and not args.tiny:
        parser.error("name the data set's folder")
    if args.folder is None:
        args.folder = args.out / "painted_extract"
        for part in ("train", "test"):
            images.paint(args.folder / part, ["a", "b"], 3)
    backbone, rows = backbones.THUMBNAIL if args.tiny else backbones.VIT, []
    arrays: dict[str, np.ndarray] = {}
    for name, part in zip(("train", "test"), images.splits(args.folder), strict=True):
        x, y = backbones.features(backbone, part, args.out / "cache", args.bfloat16)
        arrays |= {f"x_{name}": x.astype(np.float16), f"y_{name}": y}
        rows.append([name, *x.shape, len(np.unique(y))])
    path = args.out / f"{args.name}-vit.npz"
    np.savez(path, allow_pickle=False, **arrays)
    text = report.table(["split", "images", "features", "classes"], rows)
    text += f"\n\nWritten to {path}. The other scripts look for it in $BAYESFLY_DATA."
    report.finish(args, "extract", text, f"evaluation.fly_paper.extract {args.name} FOLDER")


if __name__ == "__main__":
    main()
