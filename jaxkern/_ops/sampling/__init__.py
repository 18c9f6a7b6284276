"""Selecting and drawing tokens."""
