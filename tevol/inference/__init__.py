"""Infer contact energies from the alignments of real families, one at a time or jointly."""
