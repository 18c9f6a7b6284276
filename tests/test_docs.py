"""The examples in docstrings and in the docs run."""

import doctest
import re

import jax
import jax.numpy as jnp
import pytest
from support.helpers import ROOT

import jaxkern as jk
import jaxkern.nnx

LAYERS = jaxkern.nnx.GatedDeltaNet, jaxkern.nnx.Mamba, jaxkern.nnx.Mamba2
# Result types are shown by the functions that return them.
NO_EXAMPLE = ("testing", "Clustering", "Inspection", "Kernel", "LogProbs", "Measurement")
PUBLIC = [getattr(jk, name) for name in jk.__all__ if name not in NO_EXAMPLE]


@pytest.mark.parametrize("thing", [*PUBLIC, jk.testing.check, *LAYERS], ids=lambda t: t.__name__)
def test_docstring(thing):
    names = {"jax": jax, "jnp": jnp, "jk": jk, thing.__name__: thing}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if "```python" in p.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    with jk.implementation("auto"):
        exec("\n".join(blocks), {})
