"""The base classes that every adapter extends."""
