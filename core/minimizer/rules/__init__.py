"""The interchangeable rules of a method: radius, damping, momentum and line search."""
