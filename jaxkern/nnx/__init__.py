"""Flax NNX layers on jaxkern's ops. Flax is needed only by this package."""

import importlib

from jaxkern import _pickling

try:
    importlib.import_module("flax")
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxkern.nnx needs Flax: pip install flax", name="flax") from error

from jaxkern.nnx._attention import dot_product_attention
from jaxkern.nnx._delta_net import GatedDeltaNet
from jaxkern.nnx._mamba import Mamba, Mamba2
from jaxkern.nnx._moe import MoE
from jaxkern.nnx._norms import LayerNorm, RMSNorm
from jaxkern.nnx._recurrent import MambaCache

__all__ = [
    "GatedDeltaNet",
    "LayerNorm",
    "Mamba",
    "Mamba2",
    "MambaCache",
    "MoE",
    "RMSNorm",
    "dot_product_attention",
]

_pickling.publish(
    GatedDeltaNet, LayerNorm, Mamba, Mamba2, MambaCache, MoE, RMSNorm, module=__name__
)
_pickling.make_exportable(MambaCache)
