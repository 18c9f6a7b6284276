"""The ops as a textbook writes them, sharing nothing with jaxkern's definitions.

`xp` is NumPy for expected values and jax.numpy for expected derivatives, both in float64.
test_oracles.py ties the two together, and to SciPy.
"""

import jax
import numpy as np


def rms_norm(xp, x, weight=1.0, *, eps=1e-6):
    return x / xp.sqrt(xp.mean(x**2, axis=-1, keepdims=True) + eps) * weight


def add_rms_norm(xp, x, residual, weight=1.0, *, eps=1e-6):
    return rms_norm(xp, x + residual, weight, eps=eps), x + residual


def gated_rms_norm(xp, x, gate, weight=1.0, *, eps=1e-6, gate_first=False):
    silu = gate * (1 + xp.tanh(gate / 2)) / 2
    normed = rms_norm(xp, x * silu if gate_first else x, weight, eps=eps)
    return normed if gate_first else normed * silu


def layer_norm(xp, x, weight=1.0, bias=0.0, *, eps=1e-5):
    deviation = xp.sqrt(xp.var(x, axis=-1, keepdims=True) + eps)
    return (x - xp.mean(x, axis=-1, keepdims=True)) / deviation * weight + bias


def cross_entropy(xp, logits, labels, *, label_smoothing=0.0, z_loss=0.0, softcap=None):
    z = softcap * xp.tanh(logits / softcap) if softcap else logits
    row_max = xp.max(z, axis=-1, keepdims=True)
    log_total = row_max + xp.log(xp.sum(xp.exp(z - row_max), axis=-1, keepdims=True))
    log_p = z - log_total
    loss = -xp.take_along_axis(log_p, xp.maximum(labels, 0)[..., None], axis=-1)[..., 0]
    if label_smoothing:
        loss = (1 - label_smoothing) * loss - label_smoothing * xp.mean(log_p, axis=-1)
    return xp.where(labels == -100, 0.0, loss + z_loss * log_total[..., 0] ** 2)


def linear_cross_entropy(xp, hidden, weight, labels, bias=0.0, **options):
    return cross_entropy(xp, hidden @ weight + bias, labels, **options)


def _log_softmax(xp, z):
    shifted = z - xp.max(z, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def linear_log_probs(xp, hidden, weight, bias, labels, *, temperature=1.0, softcap=None):
    """The log-probabilities, the entropy and the logsumexp."""
    z = hidden @ weight + bias
    z = (softcap * xp.tanh(z / softcap) if softcap else z) / temperature
    log_p = _log_softmax(xp, z)
    of_label = xp.take_along_axis(log_p, xp.maximum(labels, 0)[..., None], axis=-1)[..., 0]
    results = of_label, -xp.sum(xp.exp(log_p) * log_p, axis=-1), (z - log_p)[..., 0]
    return tuple(xp.where(labels == -100, 0.0, x) for x in results)


def linear_kl_divergence(
    xp, *layers, temperature=1.0, reverse=False, softcap=None, teacher_softcap=None
):
    student, teacher = (
        _log_softmax(xp, (cap * xp.tanh(x @ w / cap) if cap else x @ w) / temperature)
        for x, w, cap in [(*layers[:2], softcap), (*layers[2:], teacher_softcap)]
    )
    p, q = (student, teacher) if reverse else (teacher, student)
    return xp.sum(xp.exp(p) * (p - q), axis=-1)


def softmax(xp, x):
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True, initial=-np.inf))
    return e / xp.sum(e, axis=-1, keepdims=True)


def top_k(xp, x, k):
    indices = xp.argsort(-x, axis=-1, stable=True)[..., :k]
    return xp.take_along_axis(x, indices, axis=-1), indices


def _by_segment(xp, reduction, terms, ids, segments):
    """`terms [..., n, f]`, by NumPy's own scatter or by jax.ops."""
    batch, width = terms.shape[:-2], terms.shape[-1]
    ids, items = xp.broadcast_to(ids, terms.shape[:-1]), int(np.prod(batch))
    offsets = segments * xp.arange(items).reshape(*batch, 1)
    flat = xp.where((ids >= 0) & (ids < segments), ids + offsets, items * segments).ravel()
    terms = terms.reshape(ids.size, width)
    if xp is np:
        ufunc, start = {
            "sum": (np.add, 0),
            "max": (np.maximum, -np.inf),
            "min": (np.minimum, np.inf),
        }[reduction]
        totals = np.full((items * segments + 1, width), start, float)
        ufunc.at(totals, flat, terms)
    else:
        totals = getattr(jax.ops, f"segment_{reduction}")(terms, flat, items * segments + 1)
    return totals[:-1].reshape(*batch, segments, width)


def segment(xp, data, ids, segments, reduction="sum"):
    if reduction != "mean":
        return _by_segment(xp, reduction, data, ids, segments)
    counts = segment(xp, xp.ones((*data.shape[:-1], 1)), ids, segments)
    return segment(xp, data, ids, segments) / xp.maximum(counts, 1)


def aggregate(xp, features, weights, senders, receivers, *, reduce="sum"):
    nodes = features.shape[-2]
    receivers = xp.where((senders >= 0) & (senders < nodes), receivers, -1)
    messages = features[..., xp.clip(senders, 0, nodes - 1), :] * weights[..., None]
    degrees = segment(xp, xp.ones((len(senders), 1)), receivers, nodes)
    return xp.where(degrees > 0, segment(xp, messages, receivers, nodes, reduce), 0.0)


def nearest_centroid(xp, points, centroids):
    squared = xp.sum((points[..., None, :] - centroids) ** 2, -1)
    labels = xp.argmin(squared, -1)
    return labels, xp.take_along_axis(squared, labels[..., None], -1)[..., 0]


def dot_product_attention(
    xp,
    q,
    k,
    v,
    bias=0.0,
    mask=True,
    *,
    scale=None,
    is_causal=False,
    local_window_size=None,
    query_seq_lengths=np.inf,
    key_value_seq_lengths=np.inf,
    segment_ids=None,
    key_segment_ids=None,
    query_offset=0,
    softcap=None,
    sinks=None,
    mask_mod=None,
    score_mod=None,
    return_residual=False,
    kept=1.0,
):
    """The two functions are called once, on arrays that broadcast. `kept` is dropout's factor."""
    k, v = (xp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = scale * xp.einsum("...thd,...shd->...hts", q, k)
    scores = (softcap * xp.tanh(scores / softcap) if softcap else scores) + bias
    t, s = xp.arange(q.shape[-3])[:, None], xp.arange(k.shape[-3])
    batch = np.arange(np.prod(q.shape[:-3], dtype=int)).reshape(*q.shape[:-3], 1, 1, 1)
    offset = xp.asarray(query_offset)[..., None, None, None]
    indices = xp.asarray(batch), xp.arange(q.shape[-2])[:, None, None], t + offset, s
    mask = mask & mask_mod(*indices) if mask_mod else mask
    scores = score_mod(scores, *indices) + xp.zeros_like(scores) if score_mod else scores
    window = np.inf if local_window_size is None else local_window_size
    left, right = window if isinstance(window, tuple | list) else (window, window)
    ends = [
        xp.asarray(x)[..., None, None, None] for x in (query_seq_lengths, key_value_seq_lengths)
    ]
    sees = mask & (t < ends[0]) & (s < ends[1]) & (scores != -np.inf)
    t = t + offset
    sees = sees & (t - s <= left) & (s - t <= right) & ((s <= t) | (not is_causal))
    if segment_ids is not None:
        key_ids = segment_ids if key_segment_ids is None else key_segment_ids
        sees = sees & (segment_ids[..., None, :, None] == key_ids[..., None, None, :])
    sees_any = xp.any(sees, -1, keepdims=True)
    scores = xp.where(sees, scores, xp.where(sees_any, -np.inf, 0.0))
    if sinks is not None:
        scores = xp.concatenate([scores, sinks[:, None, None] + xp.zeros_like(scores[..., :1])], -1)
    p = softmax(xp, scores)[..., : len(s)] * sees_any
    out = xp.einsum("...hts,...shd->...thd", p * kept, v)
    if not return_residual:
        return out
    top = xp.max(scores, -1)
    return out, xp.swapaxes(top + xp.log(xp.sum(xp.exp(scores - top[..., None]), -1)), -1, -2)


def ragged_dot(xp, lhs, rhs, sizes, group_offset=0):
    """Every row times every matrix, of which one is kept."""
    ends = xp.cumsum(xp.maximum(sizes, 0) * 1.0, -1)
    groups = xp.sum(ends[..., None, :] <= xp.arange(lhs.shape[-2])[:, None], -1)
    is_own = (groups[..., None] - group_offset == xp.arange(len(rhs))) & (
        groups[..., None] < sizes.shape[-1]
    )
    return xp.einsum("...mgk,gkn->...mn", xp.where(is_own[..., None], lhs[..., None, :], 0), rhs)


def activate(xp, hidden, activation, interleaved=False):
    is_gated = (
        activation.endswith("glu")
        if isinstance(activation, str)
        else activation.__code__.co_argcount == 2
    )
    halves = (
        [hidden[..., ::2], hidden[..., 1::2]] if interleaved else xp.split(hidden, 1 + is_gated, -1)
    )
    if callable(activation):
        return activation(*halves)
    h, factor = (*halves, 1)[:2]
    if activation in ("swiglu", "silu"):
        return factor * h * (1 + xp.tanh(h / 2)) / 2
    if activation in ("geglu", "gelu"):
        return factor * h * (1 + xp.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2
    return xp.where(h > 0, h, 0) ** (1 + (activation == "relu2"))


def moe(xp, x, w_in, w_out, ids, gates, *, activation="swiglu", bias_in=0, bias_out=0, **options):
    """Every token through every expert."""
    activated = activate(xp, xp.einsum("...d,edf->...ef", x, w_in) + bias_in, activation, **options)
    weights = xp.sum(xp.where(ids[..., None] == xp.arange(len(w_in)), gates[..., None], 0), -2)
    terms = xp.einsum("...ef,efd->...ed", activated, w_out) + bias_out
    return xp.einsum("...e,...ed->...d", weights, terms)


def token_probabilities(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, stable=True)[:top_k]
    p = softmax(np, logits[order] / temperature)
    p = p[: np.searchsorted(np.cumsum(p), top_p) + 1]
    p = p[p >= min_p * p[0]]
    return np.bincount(order[: len(p)], p / p.sum(), len(logits))


def _recur(xp, step, h, series, reverse=False):
    """Runs `h, y = step(h, inputs)` along the first axis of `series`, one step at a time."""
    if xp is not np:
        return jax.lax.scan(step, h, series, reverse=reverse)
    steps = len(series[0])
    ys = np.empty(
        (steps, *step(h, [np.zeros(s.shape[1:], s.dtype) for s in series])[1].shape), h.dtype
    )
    for t in reversed(range(steps)) if reverse else range(steps):
        h, ys[t] = step(h, [s[t] for s in series])
    return h, ys


def _restarts(xp, segment_ids, like):
    """[time, batch..., 1, 1]: whether the id differs from the step before."""
    ids = xp.zeros(like.shape[:-1], int) if segment_ids is None else segment_ids
    changed = (ids != xp.roll(ids, 1, -1)) & (xp.arange(ids.shape[-1]) > 0)
    return xp.moveaxis(changed, -1, 0)[..., None, None]


def linear_scan(xp, a, b, *, axis, initial=None, reverse=False):
    def step(h, inputs):
        h = inputs[0] * h + inputs[1]
        return h, h

    series = [xp.moveaxis(s, axis, 0) for s in (xp.broadcast_to(a, b.shape), b)]
    h = xp.zeros(series[1].shape[1:], b.dtype) if initial is None else initial
    return xp.moveaxis(_recur(xp, step, h, series, reverse)[1], 0, axis)


def selective_scan(xp, x, dt, A, B, C, *, initial=None, segment_ids=None):
    def step(h, inputs):
        x, dt, B, C, restarts = inputs
        h = xp.exp(xp.einsum("...d,dn->...dn", dt, A)) * xp.where(restarts, 0.0, h)
        h = h + xp.einsum("...d,...n->...dn", dt * x, B)
        return h, xp.einsum("...dn,...n->...d", h, C)

    series = [*(xp.moveaxis(s, -2, 0) for s in (x, dt, B, C)), _restarts(xp, segment_ids, x)]
    h = xp.zeros((*x.shape[:-2], *A.shape)) if initial is None else initial
    h, y = _recur(xp, step, h, series)
    return xp.moveaxis(y, 0, -2), h


def gated_delta_rule(
    xp, q, k, v, log_decay, beta, *, scale=None, normalize_qk=False, initial=None, segment_ids=None
):
    def step(state, inputs):
        q, k, v, log_decay, beta, restarts = inputs
        state = xp.exp(log_decay)[..., None] * xp.where(restarts[..., None], 0.0, state)
        if is_delta:
            v = beta * (v - xp.einsum("...k,...kv->...v", k, state))
        state = state + k[..., :, None] * v[..., None, :]
        return state, scale * xp.einsum("...k,...kv->...v", q, state)

    is_delta = beta is not None
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    if normalize_qk:
        q, k = (x / xp.sqrt(xp.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (xp.repeat(x, v.shape[-2] // x.shape[-2], -2) for x in (q, k))
    gates = [xp.zeros(v.shape[:-1]) if x is None else x for x in (log_decay, beta)]
    gates = [x if x.ndim == v.ndim else x[..., None] for x in gates]
    series = [xp.moveaxis(x, -3, 0) for x in (q, k, v, *gates)]
    restarts = _restarts(xp, segment_ids, v.sum(-1))
    shape = *v.shape[:-3], *k.shape[-2:], v.shape[-1]
    state, out = _recur(
        xp, step, xp.zeros(shape) if initial is None else initial, [*series, restarts]
    )
    return xp.moveaxis(out, 0, -3), state


def linear_attention(xp, q, k, v, log_decay=None, **options):
    return gated_delta_rule(xp, q, k, v, log_decay, None, **options)


def causal_conv1d(xp, x, weight, bias=0.0, *, activation=None, initial=None, segment_ids=None):
    def step(past, inputs):
        window = xp.concatenate([xp.where(inputs[1], 0.0, past), inputs[0][..., None, :]], -2)
        return window[..., 1:, :], xp.sum(window * weight, -2) + bias

    past = xp.zeros((*x.shape[:-2], len(weight) - 1, x.shape[-1])) if initial is None else initial
    past, z = _recur(xp, step, past, [xp.moveaxis(x, -2, 0), _restarts(xp, segment_ids, x)])
    return xp.moveaxis(z * (1 + xp.tanh(z / 2)) / 2 if activation else z, 0, -2), past


def rotated(x, angles, first=0):
    """Rotates the channels of `[batch, tokens, heads, width]` from `first` on, in NumPy."""
    half, x = angles.shape[-1], np.array(x, np.float64)
    a, b = slice(first, first + half), slice(first + half, first + 2 * half)
    z = (x[..., a] + 1j * x[..., b]) * np.exp(1j * angles)[:, :, None]
    x[..., a], x[..., b] = z.real, z.imag
    return x
