"""Checks an op against a plain JAX function, under every transform that jaxkern promises."""

from jaxkern._checks import check

__all__ = ["check"]
