"""The factory: from an op's signature, plain definition and kernels to a JAX function."""

from jaxkern._primitive.apply import apply
from jaxkern._primitive.handlers import Handlers
from jaxkern._primitive.op import Op
from jaxkern._primitive.signature import Signature, wide

__all__ = ["Handlers", "Op", "Signature", "apply", "wide"]
