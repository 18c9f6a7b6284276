"""Users' own CUDA, compiled at run time for a GPU or for the emulator."""
