"""Free text against logistic regression, and explanations against a known function."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression

import bayesfly
from evaluation.common import text

REGRESSION = "logistic regression"
_PENALTIES = (3, 10, 30, 100, 300)  # scikit-learn's C
_NOISE_COLUMNS = 4


def messages(method: str, seed: int, tiny: bool) -> dict[str, Any]:
    """Accuracy on BANKING77's test messages, after one shuffled pass by a head."""
    train, test = _messages(tiny)
    train = train.sample(frac=1, random_state=seed)
    if method != REGRESSION:
        model = bayesfly.FlyClassifier(method, random_state=seed)
        if method == "adaptive":
            model.set_params(delay=0)  # row by row, so that no row is learned twice
        model.partial_fit(train[["text"]], train["intent"])
        return {"accuracy": model.score(test[["text"]], test["intent"])}
    cut = len(train) * 4 // 5
    settings = [(words, c) for words in (1, 2) for c in _PENALTIES]
    best = max(settings, key=lambda setting: _logistic(train[:cut], train[cut:], *setting))
    return {"accuracy": _logistic(train, test, *best)}


def _logistic(train: pd.DataFrame, test: pd.DataFrame, longest: int, c: float) -> float:
    hasher = HashingVectorizer(ngram_range=(1, longest), alternate_sign=False, token_pattern=r"\w+")
    x, asked = hasher.transform(train["text"]), hasher.transform(test["text"])
    used = np.unique(x.indices)  # the other weights would stay at 0
    model = LogisticRegression(C=c, max_iter=500).fit(x[:, used], train["intent"])
    return float(model.score(asked[:, used], test["intent"]))


def _messages(tiny: bool) -> list[pd.DataFrame]:
    if tiny:
        rows = [(f"my {thing} has a fault, case {n}", thing) for n in range(30) for thing in "ab"]
        found = {"train": rows, "test": rows}
    else:
        found = text.messages("banking77")
    return [pd.DataFrame(found[split], columns=["text", "intent"]) for split in ("train", "test")]


def explanations(head: str, seed: int, tiny: bool) -> dict[str, Any]:
    """A line, a wave, a parabola and a category's level, beside columns of noise."""
    rng, rows = np.random.default_rng(seed), 300 if tiny else 10_000
    x = pd.DataFrame(rng.standard_normal((rows, 3)), columns=["line", "wave", "parabola"])
    shop = rng.integers(6, size=rows)
    terms = {
        "line": 2 * x["line"],
        "wave": 2 * np.sin(2 * x["wave"]),
        "parabola": x["parabola"] ** 2,
    }
    terms["shop"], x["shop"] = np.array([-2, 1, 0, 3, -1, 2])[shop], np.array(list("abcdef"))[shop]
    noise = [f"noise {n}" for n in range(_NOISE_COLUMNS)]
    x[noise[1:]] = rng.standard_normal((rows, _NOISE_COLUMNS - 1))
    x[noise[0]] = rng.choice(list("vwxyz"), rows)
    y, cut = sum(terms.values()) + 0.5 * rng.standard_normal(rows), rows * 19 // 20
    model = bayesfly.FlyRegressor(head, kenyon_cells=200 if tiny else None, random_state=seed)
    found = model.fit(x[:cut], y[:cut]).explain(x[cut:])
    sizes = dict(zip(found.columns, np.abs(found.values).mean(axis=0), strict=True))
    return {
        "correlation": min(
            np.corrcoef(found[name], term[cut:])[0, 1] for name, term in terms.items()
        ),
        "noise": sum(sizes[name] for name in noise) / sum(sizes.values()),
        "gap": np.abs(found.base + found.values.sum(axis=1) - model.predict(x[cut:])).max(),
    }
