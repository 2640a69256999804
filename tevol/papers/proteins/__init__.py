"""Reproduce the protein paper: Jha, Vishveshwara and Banavar, Protein Science 19, 603 (2010)."""
