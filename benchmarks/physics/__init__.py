"""Physics-informed networks, against Adam followed by L-BFGS."""
