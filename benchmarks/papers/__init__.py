"""The thesis's and the slides' experiments."""
