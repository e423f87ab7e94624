"""Mini-batch training around the pure update: its cost model, its driver and its schedule."""
