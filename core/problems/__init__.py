"""Problem protocols, problems made from functions, and finite differences."""
