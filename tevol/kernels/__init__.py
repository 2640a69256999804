"""This package holds the numba kernels, which read and write arrays that the caller allocates."""
