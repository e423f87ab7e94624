"""Selects the method, the batch size and the phases of `auto`."""
