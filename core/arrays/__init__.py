"""The NumPy backend, trees of arrays, and memory limits."""
