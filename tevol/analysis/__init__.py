"""Estimate contact energies and compare them with the truth, lazily over a grid."""
