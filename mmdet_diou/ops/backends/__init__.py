"""The eager, Numba and Triton implementations of the operations."""
