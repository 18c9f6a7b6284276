"""Reductions over segments and graphs."""
