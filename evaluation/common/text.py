"""Embed the messages of CLINC150 and Banking77 with MiniLM, and keep the result in OUT/cache."""

import csv
import functools
import gzip
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bayesfly import data
from evaluation.common import files, report, sweep

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NAMES = ("clinc150", "banking77")
_BATCH = 128
Messages = list[tuple[str, str]]  # (text, intent)


class Intents(NamedTuple):
    """Embeddings of unit length. Only CLINC150 has messages that belong to no intent."""

    dataset: data.Dataset
    out_of_scope: np.ndarray


def intents(name: str, cache: Path, tiny: bool = False) -> Intents:
    """The official training and test splits. A tiny run gets synthetic odours in their place."""
    if tiny:
        (x, y), (x_test, y_test) = data.odours(0, classes=12, features=128, train=360, test=120)
        known, tested = y < 10, y_test < 10
        dataset = data.Dataset((x[known], y[known]), (x_test[tested], y_test[tested]))
        return Intents(dataset, x_test[~tested])
    path = cache / f"{name}-minilm.npz"
    if not path.is_file():
        _embed_splits(messages(name), path)
    with np.load(path) as found:
        train, test = ((found[f"x_{split}"], found[f"y_{split}"]) for split in ("train", "test"))
        return Intents(data.Dataset(train, test), found["x_out_of_scope"])


def messages(name: str) -> dict[str, Messages]:
    """The raw text of each split, from ``$BAYESFLY_DATA/text``."""
    if name == "clinc150":
        splits = json.loads(_read("clinc150_full.json.gz"))
        names = {"train": "train", "test": "test", "out_of_scope": "oos_test"}
        return {ours: list(map(tuple, splits[theirs])) for ours, theirs in names.items()}
    found: dict[str, Messages] = {"out_of_scope": []}
    for split in ("train", "test"):
        rows = csv.DictReader(_read(f"banking77_{split}.csv.gz").splitlines(keepends=True))
        found[split] = [(row["text"], row["category"]) for row in rows]
    return found


class Encoder(torch.nn.Module):
    """Frozen MiniLM: from `tokens` to the mean of each text's token vectors, at unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.network = _load()[1].requires_grad_(False)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        vectors = self.network(**batch).last_hidden_state
        return torch.nn.functional.normalize((vectors * batch["attention_mask"][..., None]).sum(1))


def tokens(texts: list[str]) -> Any:
    return dict(_load()[0](texts, padding=True, truncation=True, return_tensors="pt"))


def embed(texts: list[str]) -> np.ndarray:
    """Texts of like length share a batch, so that little of it is padding."""
    encoder = Encoder()
    found = np.empty((len(texts), encoder.network.config.hidden_size), np.float32)
    order = np.argsort([len(_load()[0].tokenize(text)) for text in texts], kind="stable")
    for start in range(0, len(order), _BATCH):
        rows = order[start : start + _BATCH]
        found[rows] = encoder(tokens([texts[row] for row in rows])).numpy()
    return found


def _embed_splits(splits: dict[str, Messages], path: Path) -> None:
    classes = sorted({intent for _, intent in splits["train"]})
    arrays = {f"x_{name}": embed([text for text, _ in split]) for name, split in splits.items()}
    for name in ("train", "test"):
        arrays[f"y_{name}"] = np.searchsorted(classes, [intent for _, intent in splits[name]])
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.npz")
    np.savez(partial, allow_pickle=False, **arrays)
    partial.replace(path)


def _read(name: str) -> str:
    return gzip.decompress(files.data_file(f"text/{name}").read_bytes()).decode("utf-8")


@functools.cache
def _load() -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()


def main(argv: list[str] | None = None) -> None:
    args = sweep.parser(__doc__).parse_args(argv)
    rows = []
    for name in NAMES:
        ((x, y), (x_test, _)), out_of_scope = intents(name, args.out / "cache", args.tiny)
        rows.append([name, len(np.unique(y)), len(x), len(x_test), len(out_of_scope)])
    header = ["data", "intents", "training messages", "test messages", "out of scope"]
    report.finish(args, "text", report.table(header, rows), "evaluation.common.text")


if __name__ == "__main__":
    main()
