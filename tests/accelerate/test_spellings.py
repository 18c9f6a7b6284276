"""Random spellings are rewritten, and near misses keep their own meaning."""

import pytest
from support import spellings
from support.accelerated import assert_same, rewrites

pytestmark = pytest.mark.on_cpu

OPS = {
    spellings.attention: {"dot_product_attention"},
    spellings.loss: {"linear_cross_entropy", "linear_log_probs"},
    spellings.norm: {"rms_norm", "layer_norm"},
    spellings.experts: {"moe"},
}
TWISTS = [
    *((spellings.attention, twist) for twist in spellings.ATTENTION_TWISTS),
    *((spellings.loss, twist) for twist in spellings.LOSS_TWISTS),
    *((spellings.norm, twist) for twist in spellings.NORM_TWISTS),
    *((spellings.experts, twist) for twist in spellings.EXPERT_TWISTS),
]


@pytest.mark.quick(20)
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("spell", OPS)
def test_a_spelling_is_rewritten(spell, seed):
    program, args = spell(spellings.Draw(seed))
    (op,) = rewrites(program, *args)
    assert op in OPS[spell]
    assert_same(program, *args)


@pytest.mark.quick(len(TWISTS))
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("spell", "twist"), TWISTS)
def test_a_near_miss_keeps_its_meaning(spell, twist, seed):
    program, args = spell(spellings.Draw(seed), twist)
    assert_same(program, *args)
