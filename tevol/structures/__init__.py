"""Read real proteins, and compute their contacts, secondary structure and burial."""
