"""The Zarr stores of sweeps and corpora: schema, layout, integrity, reading and writing."""
