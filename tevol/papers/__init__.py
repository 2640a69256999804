"""Pages that reproduce published results with the public API, and compare the values."""
