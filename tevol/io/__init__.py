"""Read users' text files, and write output files atomically."""
