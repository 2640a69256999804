"""Energy terms of a potential for real proteins. Each term is linear in a protein's features."""
