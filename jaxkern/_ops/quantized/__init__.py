"""Weights of 4 or 8 bits, and the matmuls that read them."""
