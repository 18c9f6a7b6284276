"""A matmul whose result goes through a softmax is attention, or a linear layer and its loss."""

from collections.abc import Iterator

from jaxkern._accelerate import axes
from jaxkern._accelerate.findings import Context, Mismatch, Miss, Rewrite
from jaxkern._accelerate.graph import Node
from jaxkern._accelerate.patterns import attention, loss
from jaxkern._accelerate.products import Product
from jaxkern._accelerate.softmax.uses import Uses

_MIN_REPORTED_SCORES = 2**22  # A smaller softmax, such as a router's, is not worth a line.


def match(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    if not all(x.is_float and 0 not in x.shape for x in (*node.inputs, node.output)):
        return
    if not all(isinstance(size, int) for x in node.inputs for size in x.shape):  # It is symbolic.
        return
    product = Product.of(node)
    uses = Uses(product)
    if not uses.softmax:
        return
    is_attention = uses.has_values or any(node.params["dimension_numbers"][1])
    try:
        if uses.obstacle:
            raise Mismatch(uses.obstacle)
        if len({state.steps for state in uses.results.values()}) != 1:
            raise Mismatch("its scores are changed in two different ways")
        yield (attention if is_attention else loss).rewrite(product, uses.results, context)
    except Mismatch as reason:
        if (
            context.rewrites_all
            or axes.size_of(axes.leaves(*product.layout)) >= _MIN_REPORTED_SCORES
        ):
            yield Miss("attention" if is_attention else "loss", node, str(reason))
