"""Solvers for min gᵀp + ½pᵀBp subject to ‖p‖ ≤ Δ (thesis Eq. 3.5).

Each is constructed once from a `QuadraticModel` and solved for many radii. Solving for a smaller
radius never repeats a product. Names such as `pd` are inner products: pᵀd.
"""
