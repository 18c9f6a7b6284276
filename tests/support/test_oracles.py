"""The expected values are themselves right."""

import numpy as np
import scipy.special
import scipy.stats

from jaxkern.testing._compare import assert_close, in_float64, widened
from jaxkern.testing._transforms import _tangents, pushforward
from support import oracles
from support.table import each_op


@each_op
def test_expected_derivatives_are_numpys_finite_differences(entry):
    args = [widened(x) for x in entry.arguments()]
    floats = [i for i, x in enumerate(args) if x.dtype.kind in "fc"]
    tangents = in_float64(lambda *a: _tangents(a, 100), *(args[i] for i in floats))
    by_position = dict(zip(floats, tangents, strict=True))

    def at(step):
        moved = [x + step * by_position[i] if i in by_position else x for i, x in enumerate(args)]
        results = entry.oracle(np, *moved)
        return results if isinstance(results, tuple) else [results]

    differences = [(a - b) / 2e-6 for a, b in zip(at(1e-6), at(-1e-6), strict=True)]
    assert_close(in_float64(pushforward(entry.reference), *args), differences, 1e-7)


def test_row_oracles_agree_with_scipy():
    x, labels = np.random.default_rng(0).normal(size=(4, 9)), np.array([0, 8, 3, 3])
    assert_close(oracles.layer_norm(np, x, eps=0), scipy.stats.zscore(x, axis=-1), 1e-13)
    assert_close(oracles.rms_norm(np, x, eps=0), 3 * x / np.linalg.norm(x, axis=-1)[:, None], 1e-13)
    targets = 0.8 * np.eye(9)[labels] + 0.2 / 9
    smoothed = -(targets * scipy.special.log_softmax(x, axis=-1)).sum(-1)
    assert_close(
        oracles.cross_entropy(np, x, labels, label_smoothing=0.2, z_loss=0.5),
        smoothed + 0.5 * scipy.special.logsumexp(x, axis=-1) ** 2,
        1e-13,
    )
