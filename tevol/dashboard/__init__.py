"""Serve a sweep's page on the Dask dashboard, and compute the per-cell results that it shows."""
