"""The sizes of Llama and its descendants, and the names and shapes of their weights."""

import dataclasses
from collections.abc import Callable

import jax

import jaxkern as jk

Shapes = dict[str, tuple[int, ...]]
LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Those of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    top: int
    width: int
    normalizes_gates: bool
    shared_width: int  # 0 if there is no shared expert.


@dataclasses.dataclass(frozen=True)
class Layer:
    """By default, full attention and an MLP."""

    window: int | None = None  # How many keys a query sees, with its own.
    delta_net: DeltaNet | None = None
    experts: Experts | None = None


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    eps: float
    frequencies: tuple[float, ...]  # Of the rotary embedding, in radians per position.
    attention: Callable[..., jax.Array] = jk.dot_product_attention
    layout: tuple[Layer, ...] = ()  # If it is empty, all layers are Llama's.
    normalizes_qk: bool = False
    gates_attention: bool = False
    norm_offset: float = 0.0  # What a norm adds to its weight.

    @property
    def kinds(self) -> tuple[Layer, ...]:
        return self.layout or (Layer(),) * self.layers

    @property
    def period(self) -> int:
        """The fewest layers that, repeated, make up the model."""
        kinds, count = self.kinds, self.layers
        return next(n for n in range(1, count + 1) if kinds == kinds[:n] * (count // n))

    @property
    def shapes(self) -> Shapes:
        """Of every weight that some layer has."""
        return {name: s for kind in self.kinds for name, s in self._shapes_of(kind).items()}

    @property
    def projections(self) -> Shapes:
        """Those that get adapters. With experts no MLP does: PEFT would match the experts too."""
        has_experts = any(kind.experts for kind in self.kinds)
        return {
            name.removesuffix(".weight"): shape
            for name, shape in self.shapes.items()
            if "_proj" in name and not (has_experts and name.startswith("mlp."))
        }

    def layers_with(self, name: str) -> list[int]:
        """The layers that have a module or a weight, such as "self_attn" or "mlp.up_proj.bias"."""
        prefix = name.removesuffix(".bias") + "."
        having = {
            kind
            for kind in set(self.kinds)
            if any(f"{weight}.".startswith(prefix) for weight in self._shapes_of(kind))
        }
        return [i for i, kind in enumerate(self.kinds) if kind in having]

    def _shapes_of(self, kind: Layer) -> Shapes:
        shapes: Shapes = {f"{name}.weight": (self.width,) for name in LAYER_NORMS}
        shapes |= self._delta_net(kind.delta_net) if kind.delta_net else self._attention()
        return shapes | (
            self._experts(kind.experts) if kind.experts else self._mlp("mlp", self.mlp_width)
        )

    def _attention(self) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.key_heads * self.head_dim
        norms = "qk" if self.normalizes_qk else ""
        return {
            "self_attn.q_proj.weight": (queries * (2 if self.gates_attention else 1), self.width),
            "self_attn.k_proj.weight": (keys, self.width),
            "self_attn.v_proj.weight": (keys, self.width),
            "self_attn.o_proj.weight": (self.width, queries),
            **{f"self_attn.{part}_norm.weight": (self.head_dim,) for part in norms},
        }

    def _delta_net(self, sizes: DeltaNet) -> Shapes:
        values = sizes.heads * sizes.value_size
        return {
            "linear_attn.in_proj_qkvz.weight": (sizes.channels + values, self.width),
            "linear_attn.in_proj_ba.weight": (2 * sizes.heads, self.width),
            "linear_attn.conv1d.weight": (sizes.channels, 1, sizes.taps),
            "linear_attn.dt_bias": (sizes.heads,),
            "linear_attn.A_log": (sizes.heads,),
            "linear_attn.norm.weight": (sizes.value_size,),
            "linear_attn.out_proj.weight": (self.width, values),
        }

    def _mlp(self, module: str, width: int) -> Shapes:
        return {
            f"{module}.gate_proj.weight": (width, self.width),
            f"{module}.up_proj.weight": (width, self.width),
            f"{module}.down_proj.weight": (self.width, width),
        }

    def _experts(self, sizes: Experts) -> Shapes:
        shapes: Shapes = {
            "mlp.gate.weight": (sizes.count, self.width),
            "mlp.experts.gate_up_proj": (sizes.count, 2 * sizes.width, self.width),
            "mlp.experts.down_proj": (sizes.count, self.width, sizes.width),
        }
        if sizes.shared_width:
            shapes |= self._mlp("mlp.shared_expert", sizes.shared_width)
            shapes["mlp.shared_expert_gate.weight"] = 1, self.width
        return shapes
