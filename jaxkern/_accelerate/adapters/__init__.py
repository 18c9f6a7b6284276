"""Stand-ins for libraries' functions whose code is too long for a pattern to follow."""

from jaxkern._accelerate.adapters import keras_hub

ADAPTERS = [*keras_hub.ADAPTERS]
