"""Chooses the configuration of each of the losses' kernels."""

import numpy as np

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance
from jaxkern._ops.experts.plan import schedule
from jaxkern._ops.loss.logits import Logits
from jaxkern._ops.templates import by_name


def logit_gemm(logits: Logits, task: str, optional: set[str], card: Card) -> dict[str, Instance]:
    """`optional` names the statistics or the coefficients that the call has."""
    options, dtype = logits.flat.problem.options, logits.arrays["hidden"].dtype
    kernel = Instance.of(
        "loss/logits/kernels.cuh",
        "logit_gemm",
        card,
        t=dtype,
        task=task,
        form="lhs" if options["transposed"] or dtype == np.float32 else "out",
        consumers=card.consumers,
        adds_bias="bias" in logits.arrays,
        has_cap=bool(logits.softcap),
        has_temperature="inverse_temperature" in logits.arrays,
        has_teacher=logits.has_teacher,
        averages_over_teacher=logits.averages_over_teacher,
        has_moment=bool(optional & {"moment", "tilt"}),
        has_argmax="argmax" in optional,
        has_total="total" in optional,
    )
    return by_name(kernel, schedule(card))


def rescale(dtype: np.dtype, card: Card) -> dict[str, Instance]:
    return by_name(Instance.of("loss/logits/rescale.cuh", "rescale_exponentials", card, t=dtype))
