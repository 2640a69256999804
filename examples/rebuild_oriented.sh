#!/usr/bin/env bash
# Rebuilds the built-in potential `oriented`, from the root of a checkout.
# Usage: examples/rebuild_oriented.sh STRUCTURES DECOYS MUTATED_STRUCTURES
# docs/methods/oriented.md says which structures the shipped one comes from. Of the decoys and the mutated
# proteins only the sequences are used, to keep their homologues out.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tevol survey "$1" -o "$scratch/corpus.zarr"
tevol derive "$scratch/corpus.zarr" --terms oriented \
    --without-homologues-of "$2" --without-homologues-of "$3" \
    -o tevol/potentials/builtin/oriented.nc --force
