"""The factory: from an op's signature, plain definition and implementations to a JAX function."""

from jaxkern._primitive.apply import apply, apply_and_sum
from jaxkern._primitive.handler import (
    FlatCall,
    aligned,
    call_handler,
    call_target,
    check_handler,
    flattened,
    handler,
    with_workspace,
)
from jaxkern._primitive.masking import finite_if
from jaxkern._primitive.op import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Sizes,
    every_pass,
    named,
    slower,
    unsupported,
)
from jaxkern._primitive.settings import with_standard_promotion
from jaxkern._primitive.sharded_axis import ShardedAxis, Split
from jaxkern._primitive.signature import Signature, accum_dtype

__all__ = [
    "Arrays",
    "FlatCall",
    "Implementation",
    "Op",
    "Problem",
    "Rejection",
    "Rule",
    "ShardedAxis",
    "Signature",
    "Sizes",
    "Split",
    "accum_dtype",
    "aligned",
    "apply",
    "apply_and_sum",
    "call_handler",
    "call_target",
    "check_handler",
    "every_pass",
    "finite_if",
    "flattened",
    "handler",
    "named",
    "slower",
    "unsupported",
    "with_standard_promotion",
    "with_workspace",
]
