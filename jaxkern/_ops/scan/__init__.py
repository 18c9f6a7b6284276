"""Recurrences and convolutions along time."""
