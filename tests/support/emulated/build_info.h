// Replaces the header that CMake generates. emulation.py defines what is needed of it.
