"""Every head's way for one dict, against its way for a table."""

import numpy as np
import pytest

from tests.tables.streams import HEADS, answers, classifier, four_blobs, regressor, shop


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("make", "head"), [*((classifier, h) for h in HEADS), *((regressor, h) for h in HEADS[:2])]
)
def test_dicts_give_the_answers_and_the_model_of_tables(make, head, mixed):
    x, y = shop(260) if mixed else four_blobs(260)
    rows = x.to_dict("records") if mixed else [dict(enumerate(row)) for row in x.tolist()]
    y = (y if make is regressor else np.digitize(y, np.quantile(y, [0.3, 0.8]))).tolist()
    options = {"delay": 0} if head == "adaptive" else {}
    live, whole = make(head, **options), make(head, **options).partial_fit(rows, y)
    for number, (row, target) in enumerate(zip(rows, y, strict=True)):
        one = live.predict_one(row) if make is regressor else live.predict_proba_one(row)
        if number % 9 == 1:
            one = one if make is regressor else [one[label] for label in live.classes_]
            np.testing.assert_allclose(one, answers(live, [row])[0], rtol=1e-4, atol=1e-6)
        live.learn_one(row, target)
    np.testing.assert_allclose(answers(live, rows), answers(whole, rows), rtol=1e-4, atol=1e-6)
