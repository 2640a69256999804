"""Specify, plan, run and verify a sweep."""
