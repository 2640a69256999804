"""Run tasks on Dask: locally, on batch systems, on Kubernetes or through a gateway."""
