"""The ops as a textbook writes them, sharing nothing with jaxkern's definitions.

`xp` is NumPy for expected values and jax.numpy for expected derivatives, both in float64.
test_oracles.py ties the two together, and to SciPy.
"""


def rms_norm(xp, x, weight=1.0, *, eps=1e-6):
    return x / xp.sqrt(xp.mean(x**2, axis=-1, keepdims=True) + eps) * weight


def layer_norm(xp, x, weight=1.0, bias=0.0, *, eps=1e-5):
    deviation = xp.sqrt(xp.var(x, axis=-1, keepdims=True) + eps)
    return (x - xp.mean(x, axis=-1, keepdims=True)) / deviation * weight + bias


def cross_entropy(xp, logits, labels, *, label_smoothing=0.0, z_loss=0.0, softcap=None):
    z = softcap * xp.tanh(logits / softcap) if softcap else logits
    peak = xp.max(z, axis=-1, keepdims=True)
    log_total = peak + xp.log(xp.sum(xp.exp(z - peak), axis=-1, keepdims=True))
    log_p = z - log_total
    loss = -xp.take_along_axis(log_p, xp.maximum(labels, 0)[..., None], axis=-1)[..., 0]
    if label_smoothing:
        loss = (1 - label_smoothing) * loss - label_smoothing * xp.mean(log_p, axis=-1)
    return xp.where(labels == -100, 0.0, loss + z_loss * log_total[..., 0] ** 2)
