"""Compiles and launches CUDA source at run time, for a GPU or the emulator. It knows no ops."""
