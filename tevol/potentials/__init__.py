"""Derive potentials from real structures, and score structures and mutations with them."""
