"""Reproduce the lattice paper: Tiana et al., J. Phys.: Condens. Matter 16, 2551 (2004)."""
