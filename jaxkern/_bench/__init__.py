"""`python -m jaxkern bench`: each op beside the fastest plain JAX and the hardware limit."""
