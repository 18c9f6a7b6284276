"""`jax.nn.dot_product_attention` on cuDNN, which takes a mask only as a bias and skips no tile."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxkern import _jaxpr
from jaxkern._accelerate import axes
from jaxkern._accelerate.axes import Operand, leaves
from jaxkern._accelerate.findings import Context, Mismatch, Miss, Rewrite
from jaxkern._accelerate.graph import Node
from jaxkern._accelerate.patterns import attention
from jaxkern._accelerate.products import Product
from jaxkern._accelerate.softmax.states import Bias, Mask, Scale, State

_PRIMITIVE = "dot_product_attention_fwd_wrapper"
_HEADS_FIRST = 1  # The layout BNTH. The other is BTNH.
# JAX hides a pair by adding one of these.
_FILLS = {jnp.dtype(jnp.bfloat16): -(2.0**41), jnp.dtype(jnp.float16): -(2.0**15)}


def match(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    """Starts at the custom derivative that JAX puts around the primitive, and nothing else."""
    body = _jaxpr.open_jaxpr(node.params["call_jaxpr"])
    if [eqn.primitive.name for eqn in body.eqns] != [_PRIMITIVE]:
        return
    if body.eqns[0].invars == body.invars and body.debug_info.func_name == "_dot_product_attention":
        try:
            yield _rewrite(node, body.eqns[0].params, context)
        except Mismatch as reason:
            yield Miss("attention", node, str(reason))


def _rewrite(node: Node, params: dict[str, Any], context: Context) -> Rewrite:
    query, key, value, bias, *lengths = node.inputs
    kind, window = params["mask_type"].name, params["sliding_window_length"]
    if any(0 not in x.shape for x in lengths) or params["dropout_rate"] or len(node.outputs) > 1:
        raise Mismatch("it is on cuDNN with lengths, dropout or a residual")
    if kind not in ("CAUSAL", "NO_MASK") or (window and kind != "CAUSAL"):
        raise Mismatch("it is on cuDNN with a rule that is not causal")
    if not all(isinstance(size, int) for size in (*query.shape, *key.shape)):
        raise Mismatch("its sizes are symbolic")
    if len(query.shape) != 4 or len(key.shape) != 4:
        raise Mismatch("it is on cuDNN under vmap")

    def stored(*layout: Any) -> Any:
        return (
            (layout[0], layout[2], layout[1], layout[3])
            if params["layout"] == _HEADS_FIRST
            else layout
        )

    (size, length, count, depth), (_, key_length, key_count, _) = (
        stored(*query.shape),
        stored(*key.shape),
    )
    sizes = size, length, key_length, key_count, count // key_count, depth, value.shape[-1]
    batch, queries, keys, key_heads, group, width, value_width = axes.fresh(sizes)
    heads = key_heads + group
    operands = (
        Operand(query, stored(batch, queries, heads, width)),
        Operand(key, stored(batch, keys, key_heads, width)),
    )
    product = Product(node, operands, width, (batch, heads, queries, keys))
    terms = [] if 0 in bias.shape else _terms(Operand(bias, axes.of_operand(bias, product.layout)))
    result = State(
        "attended",
        stored(batch, queries, heads, value_width),
        (Scale(float(params["scale"])), *terms),
        classes=keys,
        values=Operand(value, stored(batch, keys, key_heads, value_width)),
    )
    band = attention.Band(leaves(queries), leaves(keys), window - 1 if window else None)
    return attention.rewrite(
        product, {node.output: result}, context, band if kind == "CAUSAL" else None
    )


def _terms(bias: Operand) -> list[Bias | Mask]:
    """The bias and the mask that JAX joined."""
    choice, fill = axes.as_choice(bias), _FILLS.get(bias.value.dtype)
    if choice and fill and choice.numbers == (fill, 0):
        return [Mask(choice.condition, True, fill, is_added=True)]
    if total := bias.value.made_by("add"):
        first, last = map(bias.input, total.inputs)
        if isinstance(mask := _terms(last)[0], Mask):
            return [Bias(first), mask]
    return [Bias(bias)]
