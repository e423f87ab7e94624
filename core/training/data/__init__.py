"""Data sources, batches and samplers, independent of any framework."""
