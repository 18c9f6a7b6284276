"""Chooses the configuration of each of the experts' kernels."""

import functools

import numpy as np

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance
from jaxkern._ops.templates import by_name
from jaxkern._primitive import Arrays


def grouped_gemm(
    form: str,
    operands: Arrays,
    result: np.dtype,
    activation: str,
    transposes_result: bool,
    card: Card,
) -> dict[str, Instance]:
    return by_name(
        Instance.of(
            "experts/grouped_gemm/kernels.cuh",
            "grouped_gemm",
            card,
            t=operands["a"].dtype,
            result=result,
            form=form,
            activation=activation,
            consumers=card.consumers,
            gathers_rows="sources" in operands,
            scatters_rows="destinations" in operands,
            transposes_result=transposes_result,
        ),
        Instance.of("experts/grouped_gemm/schedule.cuh", "schedule_gemm", card),
    )


def transpose(card: Card) -> dict[str, Instance]:
    return by_name(Instance.of("experts/grouped_gemm/transpose.cuh", "transpose_rows", card))


def sort(card: Card) -> dict[str, Instance]:
    template = functools.partial(Instance.of, "experts/moe/sort.cuh", card=card)
    return by_name(template("count_slots"), template("place_slots"))


def combine(dtype: np.dtype, card: Card) -> dict[str, Instance]:
    return by_name(Instance.of("experts/moe/kernels.cuh", "combine_terms", card, t=dtype))


def activation_gradient(dtype: np.dtype, activation: str, card: Card) -> dict[str, Instance]:
    header = "experts/moe/kernels.cuh"
    return by_name(Instance.of(header, "activation_gradient", card, t=dtype, activation=activation))
