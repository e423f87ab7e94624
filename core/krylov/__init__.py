"""Krylov methods, which access a matrix only through matrix-vector products."""
