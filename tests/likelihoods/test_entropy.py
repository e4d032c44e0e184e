import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from bayesfly.likelihoods.entropy import decompose


@settings(max_examples=60)
@given(
    samples=st.sampled_from([1, 2, 10, 33]),
    rows=st.integers(3, 150),
    classes=st.sampled_from([2, 9, 300]),
    scale=st.sampled_from([0.01, 3, 1000]),
)
def test_each_row_by_itself_follows_the_definitions(samples, rows, classes, scale):
    rng = np.random.default_rng(rows)
    logits = scale * rng.standard_normal((samples, rows, classes), np.float32)
    shares = rng.dirichlet(np.ones(samples))
    logits[:, 0], logits[0, 1, 0] = logits[0, 0], -np.inf
    probs, parts = decompose(logits, shares)

    each = special.softmax(logits.astype(float), axis=2)
    mean = np.tensordot(shares, each, 1)
    np.testing.assert_allclose(probs, mean, rtol=1e-12, atol=1e-300)
    np.testing.assert_allclose(parts.total, special.entr(mean).sum(1), atol=1e-12)
    np.testing.assert_allclose(parts.aleatoric, shares @ special.entr(each).sum(2), atol=1e-12)
    assert parts.epistemic[0] == 0 and min(part.min() for part in parts) >= 0
    for row in (0, rows - 1):
        alone, its_parts = decompose(logits[:, row : row + 1], shares)
        np.testing.assert_array_equal(alone[0], probs[row])
        np.testing.assert_array_equal(np.array(its_parts)[:, 0], np.array(parts)[:, row])
