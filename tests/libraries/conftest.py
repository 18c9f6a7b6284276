"""These tests need the libraries of libraries.txt. `make install-check` installs and runs them."""

import importlib.util
import os
import sys
from unittest import mock

import pytest

# Each of these packages imports a whole training stack, which the models do not need.
_BARE = "tunix tunix.models tunix.models.qwen3 tunix.models.qwen3p5 tunix.generate tunix.utils"
_BARE += " tunix.sft gemma gemma.gm gemma.gm.nn gemma.gm.text gemma.gm.utils gemma.gm.vision"
_MOCKED = "kauldron.kd kauldron.typing gemma.gm.ckpts metrax metrax.logging"


@pytest.fixture(autouse=True, scope="session")
def libraries():
    os.environ |= {"KERAS_BACKEND": "jax", "DECOUPLE_GCLOUD": "TRUE"}
    for name in _BARE.split():
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules.update({name: mock.MagicMock() for name in _MOCKED.split()})
    sys.modules["kauldron.kd"].nn.Identity = lambda: lambda x: x
