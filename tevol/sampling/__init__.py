"""Samplers that draw a cell's sequences in memory. `factory.create_sampler` selects one."""

# Increment this with any change that alters a cell's sequences, because one store never mixes two
# versions. tests/sampling/test_reproducibility.py pins the streams of each version.
SAMPLER_VERSION = 2
