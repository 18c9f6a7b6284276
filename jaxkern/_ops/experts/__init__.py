"""Grouped matmuls, and mixture-of-experts layers."""
