"""Seeded programs that spell attention, a loss or a norm in many ways, perhaps with a twist.

A twist changes the program's meaning, so that it only resembles the pattern.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)

    def chance(self, p=0.5):
        return self.random() < p

    def normal(self, *shape):
        return self.numbers.normal(size=shape).astype(np.float32)

    def order(self, letters):
        return "".join(self.sample(letters, len(letters)))


def _by_hand(x, axis):
    weights = jnp.exp(x - jax.lax.stop_gradient(x.max(axis, keepdims=True)))
    return weights / weights.sum(axis, keepdims=True)


def _by_logsumexp(x, axis):
    return jnp.exp(x - jax.nn.logsumexp(x, axis, keepdims=True))


def _arranged(x, have, want):
    """An array with the axes `have`, so that it broadcasts against one with `want`."""
    x = jnp.einsum(f"{have}->{''.join(c for c in want if c in have)}", x)
    return jnp.expand_dims(x, [i for i, c in enumerate(want) if c not in have])


ATTENTION_TWISTS = [
    "softmax over the queries",
    "softmax over the heads",
    "transposed weights",
    "transposed sum",
    "weights returned",
    "weights squared",
    "mask after the softmax",
    "mild fill",
    "scale after the mask",
    "negative scale",
    "relu",
    "constant weights",
    "constant sum",
    "one added to the sum",
    "first weight dropped",
    "sink left out of the total",
]


def attention(draw, twist=None):
    """With a twist all axes are equally long, so that no shape gives it away."""
    sizes = {c: 4 if twist else draw.choice([1, 2, 3, 6]) for c in "bhgq"}
    sizes |= {c: 4 if twist else draw.choice([2, 5, 8]) for c in "kde"}
    of_q, of_k, of_v, of_s, of_out = map(draw.order, ["bhgqd", "bhkd", "bhke", "bhgqk", "bhgqe"])
    of_bias, of_mask = (draw.choice(["qk", "bk", "hgqk", "bqk", "bhgqk"]) for _ in range(2))
    arrays = [draw.normal(*map(sizes.get, axes)) for axes in (of_q, of_k, of_v, of_bias)]
    fill = draw.choice([-np.inf, -1e9, -1e30, float(np.finfo(np.float32).min)])
    fill = {"mild fill": -2.0, "scale after the mask": -1e30}.get(twist, fill)
    mask = draw.normal(*map(sizes.get, of_mask)) > 0
    if fill == -np.inf or (twist and ("sum" in twist or "total" in twist)):
        mask[..., 0] = True
    elif draw.chance():
        mask[0] = False  # These queries see no key.
    masking = draw.choice(["where", "inverted", "sum", None][: 3 if twist else 4])
    scale = draw.choice([0.3, 1.7]) * (-1 if twist == "negative scale" else 1)
    scaling = draw.choice(["query", "scores", "divided", "traced"])
    is_capped, has_bias = scaling != "traced" and draw.chance(0.3), draw.chance(0.4)
    softmax = draw.choice([jax.nn.softmax, _by_hand, _by_logsumexp][: 2 + (fill == -np.inf)])
    repeats, is_shifted = draw.chance(0.3), draw.chance(0.3)
    needs_sinks = twist in ("first weight dropped", "sink left out of the total")
    of_sinks = draw.choice([None, None, "h", "hg"][2 if needs_sinks else 0 :])
    divides_last = twist == "sink left out of the total" or (not twist and draw.chance(0.3))
    arrays.append(draw.normal(*map(sizes.get, of_sinks or "")))
    axis = of_s.index(
        {"softmax over the queries": "q", "softmax over the heads": "h"}.get(twist, "k")
    )

    def repeated(x, axes):
        if not repeats:
            return x, axes
        return jnp.repeat(x[None], sizes["g"], 0), "g" + axes

    def program(q, k, v, bias, sinks, traced):
        (k, by_k), (v, by_v) = repeated(k, of_k), repeated(v, of_v)
        s = jnp.einsum(f"{of_q},{by_k}->{of_s}", q * scale if scaling == "query" else q, k)
        s = {"scores": s * scale, "divided": s / scale, "traced": s * traced}.get(scaling, s)
        s = 2 * jnp.tanh(s / 2) if is_capped else s
        s = jax.nn.relu(s) if twist == "relu" else s
        s = s + _arranged(bias, of_bias, of_s) if has_bias else s
        shown = _arranged(mask.astype(np.float32), of_mask, of_s) > 0
        if masking == "sum":
            s = (
                s + (1 - shown.astype(s.dtype)) * fill
                if fill > -np.inf
                else s + jnp.log(shown * 1.0)
            )
        elif masking:
            s = jnp.where(shown, s, fill) if masking == "where" else jnp.where(~shown, fill, s)
        s = s * 1e-30 if twist == "scale after the mask" else s
        if twist and "sum" in twist:
            weights = jnp.exp(s)
            total = weights.sum(axis, keepdims=True)
            total = {
                "transposed sum": total.swapaxes(axis, of_s.index("q")),
                "constant sum": jax.lax.stop_gradient(total),
                "one added to the sum": total + 1,
            }[twist]
            p = weights / total
        elif of_sinks and of_s[axis] == "k":
            column = jnp.broadcast_to(
                _arranged(sinks, of_sinks, of_s), s.sum(axis, keepdims=True).shape
            )
            start = int(twist == "first weight dropped")
            joined = jnp.concatenate([s, column], axis)
            weights = jnp.exp(joined - joined.max(axis, keepdims=True))
            p = weights if divides_last else softmax(joined, axis)
            p = jax.lax.slice_in_dim(p, start, start + s.shape[axis], axis=axis)
            if divides_last:
                total = p if twist else weights
                out = jnp.einsum(f"{of_s},{by_v}->{of_out}", p, v)
                return out / _arranged(total.sum(axis), of_s.replace("k", ""), of_out)
        else:
            p = softmax(
                s - jax.lax.stop_gradient(s.max(axis, keepdims=True)) if is_shifted else s, axis
            )
        p = {
            "transposed weights": p.swapaxes(axis, of_s.index("q")),
            "weights squared": p * p,
            "mask after the softmax": jnp.where(~shown, p, 0),
            "constant weights": jax.lax.stop_gradient(p),
        }.get(twist, p)
        out = jnp.einsum(f"{of_s},{by_v}->{of_out}", p, v)
        return (out, p) if twist == "weights returned" else out

    return program, [*arrays, np.float32(scale)]


LOSS_TWISTS = [
    "softmax over the tokens",
    "logits returned",
    "half of the logsumexp",
    "constant logsumexp",
    "maximum for the logsumexp",
    "a maximum for its slope",
    "two labels",
    "labels of other tokens",
    "squared losses",
    "bias for each token",
    "weights from the losses",
    "a share for each class",
]


def loss(draw, twist=None):
    batch, length, width, classes = (6,) * 4 if twist else (draw.choice([1, 3]), 5, 8, 11)
    is_tied, has_bias, is_capped, shifts, is_flat = (draw.chance(0.4) for _ in range(5))
    shifts, is_flat = (x and not twist for x in (shifts, is_flat))
    temperature = 1 if is_capped else draw.choice([1, 1, 0.7])
    picking = draw.choice(["log_softmax", "logsumexp", "one_hot"])
    ending = draw.choice(["each", "mean", "weighted", "where", "statistics", "all axes", "shares"])
    ending = "shares" if twist == "a share for each class" else ending
    labels = draw.numbers.integers(0, classes, (batch, length)).astype(np.int32)
    if picking == "one_hot" or draw.chance(0.3):
        labels[0, -1] = -1  # The last class in a gather, and none in a one-hot vector.
    weights = np.abs(draw.normal(batch, length))

    def program(hidden, table, bias):
        logits = hidden @ (table.T if is_tied else table)
        if twist == "bias for each token":
            logits = logits + bias[:, None]
        logits = logits + bias if has_bias else logits
        logits = 3 * jnp.tanh(logits / 3) if is_capped else logits
        logits = logits / temperature if temperature != 1 else logits
        ids, shares = labels, weights
        if shifts:
            logits, ids, shares = logits[:, :-1], ids[:, 1:], shares[:, 1:]
        if is_flat:
            logits, ids, shares = logits.reshape(-1, classes), ids.ravel(), shares.ravel()
        axis = -2 if twist == "softmax over the tokens" else -1

        def pick(x, ids=ids):
            x = x.swapaxes(0, 1) if twist == "labels of other tokens" else x
            return jnp.take_along_axis(x, ids[..., None], -1)[..., 0]

        log_probs, total = jax.nn.log_softmax(logits, axis), jax.nn.logsumexp(logits, axis)
        total = {
            "half of the logsumexp": total / 2,
            "constant logsumexp": jax.lax.stop_gradient(total),
            "maximum for the logsumexp": logits.max(-1),
        }.get(twist, total)
        if picking == "logsumexp" or (twist and "logsumexp" in twist):
            losses = total - pick(logits)
        elif picking == "one_hot":
            losses = -(jax.nn.one_hot(ids, classes) * log_probs).sum(-1)
        else:
            losses = -pick(log_probs)
        losses = {
            "two labels": losses - pick(log_probs, ids[::-1]),
            "squared losses": losses * losses,
            "a maximum for its slope": losses
            + logits.max(-1)
            - jax.lax.stop_gradient(logits.max(-1)),
            "weights from the losses": losses * jnp.exp(-losses),
        }.get(twist, losses)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        spread = shares[..., None, :] if twist == "a share for each class" else shares[..., None]
        one_hot = jax.nn.one_hot(ids, classes)
        result = {
            "all axes": -(log_probs * (one_hot * spread)).sum() / shares.sum(),
            "shares": (one_hot * log_probs * spread).sum((0, -1)),
            "each": losses,
            "mean": losses.mean(),
            "weighted": (losses * shares).sum() / shares.sum(),
            "where": jnp.where(shares > 0.5, losses, 0).sum(),
            "statistics": (losses.mean(), entropy, (logits.argmax(-1) == ids).mean()),
        }[ending]
        return (result, logits) if twist == "logits returned" else result

    table = draw.normal(*(classes, width)[:: 1 if is_tied else -1]) / 2
    return program, [draw.normal(batch, length, width), table, draw.normal(classes)]


NORM_TWISTS = [
    "first axis",
    "mean along the wrong axis",
    "sample variance",
    "another array",
    "weight for each row",
    "not centred",
    "constant root",
    "cubes",
]


def norm(draw, twist=None):
    shape = (6, 6) if twist else draw.choice([(7,), (3, 8), (2, 3, 5)])
    is_centred = twist == "not centred" or draw.chance()
    has_weight, has_bias, divides, by_moments = (draw.chance() for _ in range(4))
    expands = draw.chance(0.3)
    square = draw.choice([jnp.square, lambda x: x * x, lambda x: x**2])
    eps, offset = draw.choice([1e-6, 0.1]), draw.choice([0, 1])

    def mean(x):
        if twist == "mean along the wrong axis":
            return x.mean(-1)
        if twist == "sample variance":
            return x.sum(-1, keepdims=True) / (shape[-1] - 1)
        return x.mean(0 if twist == "first axis" else -1, keepdims=True)

    def program(x, weight, bias):
        y = x - mean(x) if is_centred else x
        variance = mean(jnp.abs(y**3) if twist == "cubes" else square(y))
        if is_centred and by_moments and not twist:
            variance = jnp.maximum(0, mean(square(x)) - square(mean(x)))
        variance = jax.lax.stop_gradient(variance) if twist == "constant root" else variance
        y = {"another array": y.T, "not centred": x}.get(twist, y)
        if expands and is_centred and not twist:
            scale = jax.lax.rsqrt(variance + eps) * weight
            return x * scale + (-mean(x) * scale + bias if has_bias else -mean(x) * scale)
        if expands:
            return y * weight * jax.lax.rsqrt(variance + eps)
        y = y / jnp.sqrt(variance + eps) if divides else y * jax.lax.rsqrt(variance + eps)
        y = y * weight[:, None] if twist == "weight for each row" else y
        y = y * (offset + weight) if has_weight else y
        return y + bias if has_bias else y

    return program, [draw.normal(*shape), draw.normal(shape[-1]), draw.normal(shape[-1])]


EXPERT_TWISTS = [
    "a gate for each expert",
    "a token for each expert",
    "transposed weights",
    "sum over the tokens",
    "mixing activation",
    "bias for each token",
    "shifted one-hot",
    "results returned",
    "one half twice",
    "bias after the gates",
    "gates in one row",
    "gates among ones",
]


def experts(draw, twist=None):
    count, tokens, width, hidden, top = (4,) * 5 if twist else (5, 7, 8, 6, draw.choice([1, 2]))
    storage = draw.choice(["joined", "swapped", "apart", "interleaved", "no gate"])
    storage = "joined" if twist == "one half twice" else storage
    has_biases, first, second = draw.chance(), draw.order("etf"), draw.order("etd")
    activation = draw.choice([jax.nn.silu, jax.nn.gelu, lambda x: x.clip(max=0.5) * jnp.tanh(x)])
    ids = draw.numbers.integers(-1, count, (tokens, top)).astype(np.int32)
    spreading = draw.choice(["one_hot", "add", "set", "vmap"])
    spreading = {"gates in one row": "add", "gates among ones": "add"}.get(twist, spreading)
    spreading = "one_hot" if twist in ("shifted one-hot", "a gate for each expert") else spreading
    contracts = twist not in ("bias after the gates", "sum over the tokens") and draw.chance()
    if spreading == "set":  # The winner among equal indices is not defined.
        ids = draw.numbers.random((tokens, count)).argsort()[:, :top].astype(np.int32)

    def program(x, w_in, w_out, bias_in, bias_out, gates):
        def layer(columns):
            rows, axes = (
                (x[None] * w_out[:, :1], "etd") if twist == "a token for each expert" else (x, "td")
            )
            y = jnp.einsum(f"{axes},edf->{first}", rows, w_in[..., columns])
            by = "tf" if twist == "bias for each token" else "ef"
            return y + _arranged(bias_in[:, columns], by, first) if has_biases or by == "tf" else y

        at = first.index("f")
        if storage in ("apart", "no gate"):
            gate, up = (
                layer(slice(hidden)),
                1 if storage == "no gate" else layer(slice(hidden, None)),
            )
        elif storage == "interleaved":
            both = layer(slice(None))
            gate, up = (jax.lax.slice_in_dim(both, i, None, 2, at) for i in range(2))
        else:
            gate, up = jnp.split(layer(slice(None)), 2, at)[:: 1 if storage == "joined" else -1]
        y = activation(gate) * (gate if twist == "one half twice" else up)
        y = jax.nn.softmax(y, at) if twist == "mixing activation" else y
        y = jnp.einsum(f"{first},efd->{second}", y, w_out)
        y = y + _arranged(bias_out, "ed", second) if has_biases else y
        one_hot = jax.nn.one_hot(ids, count)
        one_hot = one_hot + 0.5 if twist == "shifted one-hot" else one_hot
        weights = (
            one_hot * (gates[:, None] if twist == "a gate for each expert" else gates[..., None])
        ).sum(1)
        empty = jnp.full((tokens, count), float(twist == "gates among ones"))
        rows = jnp.arange(tokens)[:, None]
        place = empty.at[rows // 9 if twist == "gates in one row" else rows, ids]
        weights = {
            "add": place.add(gates),
            "set": place.set(gates),
            "vmap": jax.vmap(lambda row, ids, gates: row.at[ids].add(gates))(empty, ids, gates),
        }.get(spreading, weights)
        of_weights = "et" if twist == "transposed weights" else "te"
        weighted = y * _arranged(weights, of_weights, second)
        if twist == "bias after the gates":
            weighted = weighted + _arranged(bias_out, "ed", second)
        out = weighted.sum(second.index("t" if twist == "sum over the tokens" else "e"))
        out = jnp.einsum(f"{second},{of_weights}->td", y, weights) if contracts else out
        return (out, y) if twist == "results returned" else out

    shapes = [(tokens, width), (count, width, 2 * hidden), (count, hidden, width)]
    shapes += [(count, 2 * hidden), (count, width), (tokens, top)]
    return program, [draw.normal(*shape) / 2 for shape in shapes]
