"""How well can amino-acid contact energies be recovered from contact statistics?

tevol plants a known matrix of contact energies on a lattice protein, samples sequences at an
evolutionary temperature T_evol, and measures how closely each estimator gets the matrix back. One
such experiment is a *cell*, and a grid of cells is a *sweep*. Results are xarray datasets and
pandas tables. `help(tevol.invert)`, and so on, describes each of these names:

Sample sequences
    `sample` for one cell; `Spec`, `plan`, `run`, `status`, `open` and `verify` for a sweep.
Recover the matrix
    `analyze`, or its steps `pool`, `invert`, `compare` and `bound`. An estimator of your own takes
    a `ContactData`, and returns a matrix or an `Estimate`.
Study the ensemble
    `thermodynamics` and `correlations`.
Ask whether the sequences fold
    `folding`, `refolding`, `thread`, `thread_fasta`, `threshold` and `enumerate_folds`.
Use your own sequences
    `infer`, `infer_families` and `from_sequences`.
Derive potentials from real structures
    `survey`, `open_corpus`, `without_homologues`, `derive`, `choose`, `census`, `hydrophobicity`
    and `cluster`.
Use a potential
    `load_potential`, `score`, `rank` and `mutate`.
Show and share results
    The functions of `plot`, `write_report` and `export`.

Bad input raises `InputError`, and a sweep that cannot be finished raises `SweepError`.

Examples
--------
>>> import tevol
>>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=1000)
>>> result = tevol.analyze(cell, ["boltzmann", "pseudolikelihood"])
>>> result.error.squeeze().values.round(1)  # the matrix has an sd of 30
array([40.1, 10.3])
"""

import lazy_loader as _lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the public names. Each is imported on first use, so that `tevol --help` does
# not wait for numba, xarray and Dask.
__getattr__, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
