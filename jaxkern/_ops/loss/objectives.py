"""How each of the linear losses follows from its rows' statistics, and its derivatives likewise.

A derivative is given as the coefficients of ffi/ops/loss/logits/problem.h, before the temperature.
A result that is missing from the cotangents has none. Arrays are `[groups or 1, tokens]`.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern._ops.loss import common
from jaxkern._primitive import Arrays, FlatCall

Saved = list[jax.Array]  # The columns of the op's residual, "statistics".


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """`arrays` has the labels and the tokens' weights."""

    flat: FlatCall
    arrays: Arrays

    @property
    def optional_statistics(self) -> tuple[str, ...]:
        return ("total",) if self.flat.problem.options["label_smoothing"] else ()

    def results(self, statistics: Arrays) -> tuple[Arrays, Saved]:
        options, row_max = self.flat.problem.options, statistics["row_max"]
        smoothing, log_sum = options["label_smoothing"], jnp.log(statistics["row_sum"])
        loss = log_sum
        # A term with weight 0 is left out, since it may be infinite.
        if smoothing < 1:
            loss += (1 - smoothing) * (row_max - statistics["target"])
        if smoothing > 0:
            loss += smoothing * (row_max - statistics["total"] / self._classes)
        if options["z_loss"]:
            loss += options["z_loss"] * (row_max + log_sum) ** 2
        saved = [row_max, log_sum, self._by_label(loss)]
        return {"loss": self.arrays["token_weights"] * self.unweighted_loss(saved)}, saved

    def unweighted_loss(self, saved: Saved) -> jax.Array:
        """The devices that divide the vocabulary add theirs up, so only the first has it."""
        vocabulary = self.flat.split["v"]
        return jnp.where(vocabulary.index == 0, saved[2], 0) if vocabulary.is_split else saved[2]

    def coefficients(self, saved: Saved, cotangents: Arrays) -> Arrays:
        options, (row_max, log_sum, _) = self.flat.problem.options, saved
        factor = self._by_label(cotangents["loss"] * self.arrays["token_weights"])
        smoothing, growth = options["label_smoothing"], 2 * options["z_loss"] * (row_max + log_sum)
        return {
            "shift": row_max,
            "scale": factor * jnp.exp(-log_sum) * (1 + growth),
            "on_label": -factor * (1 - smoothing),
            **({"offset": -factor * (smoothing / self._classes)} if smoothing else {}),
        }

    @property
    def _classes(self) -> int:
        return self.flat.problem.sizes["v"]

    def _by_label(self, x: jax.Array) -> jax.Array:
        labels = self.arrays["labels"]
        x = jnp.where(common.is_invalid(labels, self._classes), jnp.nan, x)
        return jnp.where(labels == common.IGNORED, 0, x)


class LogProbs:
    optional_statistics = "moment", "argmax"

    def results(self, statistics: Arrays) -> tuple[Arrays, Saved]:
        row_max, log_sum = statistics["row_max"], jnp.log(statistics["row_sum"])
        mean = statistics["moment"] / statistics["row_sum"]
        results = {
            "log_probs": statistics["target"] - row_max - log_sum,
            "entropy": log_sum - mean,
            "logsumexp": row_max + log_sum,
            "argmax": statistics["argmax"],
        }
        return results, [row_max, log_sum, mean]

    def coefficients(self, saved: Saved, cotangents: Arrays) -> Arrays:
        row_max, log_sum, mean = saved
        found = {"shift": row_max}
        factor = cotangents.get("logsumexp", jnp.zeros_like(mean))
        if "log_probs" in cotangents:
            found["on_label"] = cotangents["log_probs"]
            factor -= cotangents["log_probs"]
        if "entropy" in cotangents:
            found["tilt"] = -cotangents["entropy"] * jnp.exp(-log_sum)
            factor += cotangents["entropy"] * mean
        return found | {"scale": factor * jnp.exp(-log_sum)}


@dataclasses.dataclass(frozen=True)
class Divergence:
    reverse: bool
    optional_statistics = ("moment",)

    def results(self, statistics: Arrays) -> tuple[Arrays, Saved]:
        log_sum, other_log_sum = jnp.log(statistics["row_sum"]), jnp.log(statistics["other_sum"])
        mean = statistics["moment"] / statistics["row_sum"]
        saved = [statistics["row_max"], log_sum, mean, statistics["other_max"], other_log_sum]
        return {"divergence": mean - log_sum + other_log_sum}, saved

    def coefficients(self, saved: Saved, cotangents: Arrays) -> Arrays:
        row_max, log_sum, mean, other_max, other_log_sum = saved
        factor = cotangents["divergence"] * jnp.exp(-log_sum)
        if self.reverse:
            return {
                "shift": row_max,
                "other_shift": other_max,
                "scale": -factor * mean,
                "tilt": factor,
            }
        scale = cotangents["divergence"] * jnp.exp(-other_log_sum)
        return {"shift": other_max, "other_shift": row_max, "scale": scale, "offset": -factor}


Objective = CrossEntropy | LogProbs | Divergence
