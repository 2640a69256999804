"""Estimators of contact energies, on arrays: each is a function from `ContactData` to ε/T."""
