"""River's and CapyMOA's learners on the streams, with their default settings.

They are slow, so their figures are stored in ``evaluation/results``.
``python -m evaluation.drift.peers --publish`` measures them again. CapyMOA needs Java.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evaluation.common import sweep
from evaluation.drift import streams

STORED = Path(__file__).parents[1] / "results" / "drift_peers.json"
FOREST = "River's forest"
RIVER = (FOREST, "River's linear model")
CAPYMOA_CLASSES = ("CapyMOA's ARF", "CapyMOA's SRP")
CAPYMOA_REGRESSION = ("CapyMOA's ARF", "CapyMOA's SGBR")
_COMMONEST = 100  # values of a text column that CapyMOA is told of. The rest become one value.


class Peer(NamedTuple):
    """A learner, addressed by the number of a row. It predicts a number, or one for each class."""

    predict: Callable[[int], Any]
    learn: Callable[[int], Any]


def with_calendar_and_last_target(stream: streams.Stream, delay: int, classes: bool) -> Any:
    """The table as the peers get it: times as calendar columns, and the latest known target."""
    x = stream.x.copy()
    for name in x.select_dtypes("datetime"):
        time = x.pop(name).dt
        x["hour"], x["weekday"] = time.hour + time.minute / 60, time.day_of_week
        x["day of the year"] = time.day_of_year
    last = pd.Series(stream.y, dtype=object).shift(1 + delay)
    many = classes and stream.y.max() > 1
    x["last target"] = last.map(str, na_action="ignore") if many else last.astype(float)
    return x


def river_forest(classes: bool, nominal: list[str] | None = None) -> Any:
    from river import forest

    kind = forest.ARFClassifier if classes else forest.ARFRegressor
    return kind(seed=0, nominal_attributes=nominal or None)


def _river(method: str, x: pd.DataFrame, y: np.ndarray, classes: bool) -> Peer:
    from river import compose, linear_model, optim, preprocessing

    text = list(x.select_dtypes([object, "string"]))
    if method == FOREST:
        model = river_forest(classes, text)
        if not classes:  # its leaves hold linear models, which refuse text
            x = x.assign(**{name: pd.factorize(x[name])[0] for name in text})
    else:
        numbers = compose.Discard(*text) | preprocessing.StandardScaler()
        if text:
            numbers += compose.SelectType(str) | preprocessing.OneHotEncoder(drop_zeros=True)
        linear: Any
        if not classes:
            steps = optim.AdaGrad()  # the default, plain SGD, diverges on three of the streams
            linear = preprocessing.TargetStandardScaler(linear_model.LinearRegression(steps))
        elif y.max() > 1:
            linear = linear_model.SoftmaxRegression()
        else:
            linear = linear_model.LogisticRegression()
        model = numbers | linear
    rows = [{k: v for k, v in row.items() if not pd.isna(v)} for row in x.to_dict("records")]
    targets, width = y.tolist(), int(y.max()) + 1

    def predict(row: int) -> Any:
        if not classes:
            return model.predict_one(rows[row])
        found = model.predict_proba_one(rows[row])
        return [found.get(label, 0.0) for label in range(width)]

    return Peer(predict, lambda row: model.learn_one(rows[row], targets[row]))


def _capymoa(method: str, x: pd.DataFrame, y: np.ndarray, classes: bool) -> Peer:
    from capymoa import classifier, core, regressor
    from capymoa.stream import Schema

    x, width, categories = x.copy(), int(y.max()) + 1, {}
    for name in x.select_dtypes([object, "string"]):
        common = x[name].value_counts().index[:_COMMONEST]
        x[name] = common.get_indexer(x[name]) + 1
        categories[name] = [str(code) for code in range(len(common) + 1)]
    if classes:
        categories["target"] = [str(label) for label in range(width)]
    else:
        x = x.fillna({"last target": 0})
    schema = Schema.from_custom([*x.columns, "target"], "target", categories)
    model = {
        ("CapyMOA's ARF", True): classifier.AdaptiveRandomForestClassifier,
        ("CapyMOA's SRP", True): classifier.StreamingRandomPatches,
        ("CapyMOA's ARF", False): regressor.AdaptiveRandomForestRegressor,
        ("CapyMOA's SGBR", False): regressor.StreamingGradientBoostedRegression,
    }[method, classes](schema=schema)
    kind = core.LabeledInstance if classes else core.RegressionInstance
    rows = [
        kind.from_array(schema, *row) for row in zip(x.to_numpy(float), y.tolist(), strict=True)
    ]

    def predict(row: int) -> Any:
        if not classes:
            return model.predict(rows[row])
        found = model.predict_proba(rows[row])
        return np.zeros(width) if found is None else np.pad(found, (0, width - len(found)))

    return Peer(predict, lambda row: model.train(rows[row]))


def measure(method: str, stream: str, delay: int, tiny: bool) -> dict[str, Any]:
    """Predict each row, and learn it once ``delay`` more rows have been predicted."""
    data, classes = streams.read(stream, tiny), stream in streams.CLASSES
    x = with_calendar_and_last_target(data, delay, classes)
    peer = (_river if method in RIVER else _capymoa)(method, x, data.y, classes)
    answers = []
    for row in range(len(data.y)):
        answers.append(peer.predict(row))
        if row >= delay:
            peer.learn(row - delay)
    score = streams.class_scores if classes else streams.regression_scores
    return score(np.nan_to_num(np.array(answers, float)), data.y)


def settings(tiny: bool) -> list[dict[str, Any]]:
    """Every run. A tiny one has River's alone, which need no Java."""
    runs = [(FOREST, stream, 50) for stream in streams.LATE]
    runs += [(m, stream, 0) for m in RIVER for stream in streams.CLASSES + streams.REGRESSION]
    if not tiny:
        runs += [(m, stream, 0) for m in CAPYMOA_CLASSES for stream in streams.CLASSES]
        runs += [(m, stream, 0) for m in CAPYMOA_REGRESSION for stream in streams.REGRESSION]
    return [{"method": m, "stream": s, "delay": d, "tiny": tiny} for m, s, d in runs]


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=1).parse_args(argv)
    results = sweep.run(measure, settings(args.tiny), "drift_peers", args)
    if args.publish and not args.tiny:
        STORED.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
