"""`jk.fuse`: from a jaxpr to the C++ of one thread."""
