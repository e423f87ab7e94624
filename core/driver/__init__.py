"""Connects the loops to the model, the history, the checkpoint and the user."""
