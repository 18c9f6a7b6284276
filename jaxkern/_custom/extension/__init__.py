"""Loads a PyTorch extension without PyTorch, by running its host code while JAX traces.

host_source  makes each file plain C++, in which a kernel only reports its launch
host_build   compiles those against include/jaxkern/extension/, into a program of their own
wrapper      runs that program for one call, and answers what it asks
tensors      a tensor as a strided view of a JAX array; `operations` has PyTorch's functions on them
launches     declares each launch as an ordinary kernel
parameters   checks a call's arguments, and `extension` is what users see
"""
