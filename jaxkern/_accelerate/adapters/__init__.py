"""Stand-ins for libraries' functions whose code is too long for a pattern to follow."""

from jaxkern._accelerate.adapters import gemma, keras_hub, mamba2_jax, maxtext, tunix

ADAPTERS = [
    x for library in (gemma, keras_hub, mamba2_jax, maxtext, tunix) for x in library.ADAPTERS
]
