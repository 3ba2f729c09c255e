"""The update matrix and its primitives, on the CPU or on CUDA."""
