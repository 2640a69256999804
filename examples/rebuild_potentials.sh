#!/usr/bin/env bash
# Rebuilds the built-in potentials, from the root of a checkout.
# Usage: examples/rebuild_potentials.sh STRUCTURES DECOYS
# docs/methods/potentials.md says which structures the shipped ones come from. Of the decoy sets only the
# sequences are used, to keep their homologues out of `design` and `fold`.
set -euo pipefail
built_in=tevol/potentials/builtin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tevol survey "$1" -o "$scratch/corpus.zarr"
for atoms in CA heavy; do
    for flavors in 20 60 100 300; do
        tevol derive "$scratch/corpus.zarr" --atoms $atoms --flavors $flavors -o "$scratch/$atoms$flavors.csv"
        cp "$scratch/$atoms$flavors.csv" $built_in
    done
done
tevol choose "$scratch/corpus.zarr" --without-homologues-of "$2" -o "$scratch"
cp "$scratch"/{design,fold,candidates}.csv $built_in
