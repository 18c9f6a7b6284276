"""Fixed points and linear systems."""
