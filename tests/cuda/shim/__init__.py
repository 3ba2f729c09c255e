"""A stand-in for CuPy and a GPU, for tests only.

The product's launch code runs unchanged; its kernels are built by the host compiler and run as
fibers. Wherever CuPy or CUDA is stricter than NumPy or the host, the shim is strict too.
"""
