"""Saves a run periodically, and resumes it."""
