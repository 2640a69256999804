"""Define the model's data: matrices, compositions, conformations, phylogenies and ensembles."""
