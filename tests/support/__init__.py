"""What the tests have in common: the table of ops, their oracles and small helpers."""
