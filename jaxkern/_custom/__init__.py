"""Users' own CUDA as ops: `Module`, `elementwise` and their derivatives."""
