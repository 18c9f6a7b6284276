"""Checks an op against a plain JAX function, under every transform that jaxkern supports."""

from jaxkern.testing._check import check

__all__ = ["check"]
