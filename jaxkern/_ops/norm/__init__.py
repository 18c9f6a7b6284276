"""Ops that normalise each row."""
