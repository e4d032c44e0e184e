from inference.quality import posterior
from tests.scripts.reports import number, tiny_run


def test_posteriors_are_set_beside_nuts(tmp_path):
    rows = tiny_run(posterior, tmp_path)
    assert len(rows) == 8 and 85 <= number(rows[6][5]) <= 93
