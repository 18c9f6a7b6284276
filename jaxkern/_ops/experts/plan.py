"""Chooses the configuration of each of the experts' kernels."""

import dataclasses
import functools

import numpy as np

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance, Setting
from jaxkern._ops.experts.activation import Activation, code_of
from jaxkern._ops.templates import by_name
from jaxkern._primitive import Arrays


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What a grouped GEMM does with its result, in the terms of its problem.h.

    Attributes:
      gating: which columns go together. With "halves", `second_b` has the second half.
      fills_gaps: whether the rows that are in no group get zeros.
    """

    activation: Activation | None = None
    gating: str = "none"
    transposes_result: bool = False
    parted: str = "no"
    fills_gaps: bool = False

    def options(self) -> dict[str, bool]:
        """What the handler needs of it."""
        return {
            "is_gated": self.gating != "none",
            "pairs_halves": self.gating == "halves",
            "fill_gaps": self.fills_gaps,
        }


def gemm_settings(
    form: str, operands: Arrays, result: np.dtype, epilogue: Epilogue, card: Card
) -> dict[str, Setting]:
    joined = "along_columns" if epilogue.gating == "halves" else "along_inner"
    return {
        "t": operands["a"].dtype,
        "result": result,
        "form": form,
        "consumers": card.consumers,
        "gathers_rows": "sources" in operands,
        "scatters_rows": "destinations" in operands,
        "has_bias": "bias" in operands,
        "transposes_result": epilogue.transposes_result,
        "joined": joined if "second_b" in operands else "no",
        "parted": epilogue.parted,
        "gating": epilogue.gating,
        **({"activation": code_of(epilogue.activation)} if epilogue.activation else {}),
    }


def grouped_gemm(
    form: str, operands: Arrays, result: np.dtype, epilogue: Epilogue, card: Card
) -> dict[str, Instance]:
    settings = gemm_settings(form, operands, result, epilogue, card)
    kernel = Instance.of("experts/grouped_gemm/kernels.cuh", "grouped_gemm", card, **settings)
    return by_name(kernel, schedule(card))


def schedule(card: Card) -> Instance:
    return Instance.of("experts/grouped_gemm/schedule.cuh", "schedule_gemm", card)


def transpose(card: Card) -> dict[str, Instance]:
    return by_name(Instance.of("experts/grouped_gemm/transpose.cuh", "transpose_rows", card))


def sort(card: Card) -> dict[str, Instance]:
    template = functools.partial(Instance.of, "experts/moe/sort.cuh", card=card)
    return by_name(template("count_slots"), template("place_slots"))


def combine(dtype: np.dtype, card: Card) -> dict[str, Instance]:
    return by_name(Instance.of("experts/moe/kernels.cuh", "combine_terms", card, t=dtype))


def activation_gradient(dtype: np.dtype, activation: Activation, card: Card) -> dict[str, Instance]:
    settings: dict[str, Setting] = {
        "t": dtype,
        "gating": activation.gating,
        "activation": code_of(activation),
    }
    return by_name(Instance.of("experts/moe/kernels.cuh", "activation_gradient", card, **settings))
