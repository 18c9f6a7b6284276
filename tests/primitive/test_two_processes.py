"""Sharded ops with real collectives between two processes, against the oracles."""

import re

import pytest
from support.helpers import ON_GPU, ROOT
from support.processes import outputs_of, start_two


@pytest.mark.slow
@pytest.mark.quick(6 if ON_GPU else 1)
@pytest.mark.parametrize(
    "ops",
    [
        "moe rms_norm",
        "ragged_dot segment_sum",
        "linear_cross_entropy cross_entropy",
        "linear_log_probs linear_kl_divergence",
        "dot_product_attention causal_conv1d",
        "gated_delta_rule selective_scan",
    ],
)
def test_each_sharding(ops):
    processes = start_two("-m", "support.sharded_ops", *ops.split(), cwd=ROOT / "tests")
    printed = outputs_of(processes)[0]
    kernels = dict(re.findall(r"^(\w+ \w+): (\d+) kernels, \w", printed, re.M))
    assert len(kernels) == 6, printed
    assert not ON_GPU or all(int(kernels[f"{op} batch"]) for op in ops.split()), printed
