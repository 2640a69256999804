"""Archive the files that a release writes: python tests/released/freeze.py CHECKOUT NAME.

Run this script with the release at CHECKOUT installed. It writes NAME.tar.xz in its own directory,
with the values that the release read from those files in expected.json. An archive is created once
and never modified, since it represents the files that users have stored.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import xarray as xr

import tevol

SWEEP_GRIDS = {
    # This grid has the labels that the README and the docs select.
    "sweep": {"T_evol": [20, 30], "length": [27, 80], "N_seq": [100, 10_000]},
    # The long chain splits every cell at 10,240 sequences. The low T_evol keeps the files small.
    "split": {"T_evol": 3, "length": [12, 392], "N_seq": [100, 10_300]},
    "unfinished": {
        "T_evol": [50, 80],
        "composition": ["free", "uniform"],
        "length": 20,
        "N_seq": 300,
    },
    "evolved": {
        "T_evol": 60,
        "length": 12,
        "selection": [0, 10],
        "phylogeny": ["none", "binary:8:0.2", "tree.nwk"],
        "N_seq": 200,
    },
}
NEWICK_TREE = "((A:0.1,'B b':0.25)0.9:0.1,(C:0.2,(D:0.05,E:1e-2):0.3):0.1,F:0.4);\n"
UNFINISHED_CHUNK_PATTERN = "c.0.1.1.0.0.0*"  # the cell that is deleted from unfinished.zarr
SAVED_ESTIMATORS = ["pseudolikelihood", "likelihood"]


def compute_digests(dataset):
    """Return {name: [dimensions, digest of the values]} for each variable of `dataset`."""

    def compute_digest(values):
        is_numeric = values.dtype.kind in "biuf"
        content = values.astype("<f8").tobytes() if is_numeric else str(values.tolist()).encode()
        return hashlib.sha256(content).hexdigest()[:16]

    return {
        name: [list(variable.dims), compute_digest(variable.to_numpy())]
        for name, variable in dataset.variables.items()
    }


def open_fitted_cell():
    """Open the cell of sweep.zarr whose fits and bound the archive has in `fits`."""
    return tevol.open("sweep.zarr").sel(matrix="MJ2", T_evol=30, length=27, N_seq=10_000)


def fit_other_ensembles():
    """Return estimates at a fixed composition, under selection and on trees, cached in `fits`."""
    fixed_cell = tevol.open("unfinished.zarr", partial=True).sel(T_evol=50, composition="uniform")
    estimators = ["pseudolikelihood", "pseudolikelihood-fields"]
    fits = {
        "fixed_epsilon": tevol.invert(fixed_cell, save="fits"),
        "evolved_epsilon": tevol.invert(tevol.open("evolved.zarr"), estimators, save="fits"),
    }
    return {name: np.ravel(fit.epsilon).tolist() for name, fit in fits.items()}


def run_command(command):
    subprocess.run([sys.executable, "-m", "tevol", *command.split()], check=True)


def freeze_stores():
    """Write a spec and a store for each of `SWEEP_GRIDS`, and return the stores' digests."""
    Path("tree.nwk").write_text(NEWICK_TREE)
    for name, grid in SWEEP_GRIDS.items():
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in grid.items())
        Path(f"{name}.toml").write_text(f'seed = 1\n[grid]\nmatrix = "MJ2"\n{"".join(lines)}')
        tevol.run(f"{name}.toml", f"{name}.zarr")
    expected = {"resumed": compute_digests(tevol.open("unfinished.zarr"))}
    for chunk_path in Path("unfinished.zarr").glob(f"*/{UNFINISHED_CHUNK_PATTERN}"):
        chunk_path.unlink()
    for name in SWEEP_GRIDS:
        expected[name] = compute_digests(tevol.open(f"{name}.zarr", partial=True))
    return expected


def freeze_potentials():
    """Write structures, a corpus and potentials, and return the corpus's digests and energies."""
    from helpers.peptides import build_random_peptide, write_pdb_or_skip

    for seed in range(12):
        write_pdb_or_skip(Path(f"structures/p{seed:02}.pdb"), build_random_peptide(seed, 50 + seed))
    corpus = tevol.survey("structures", "corpus.zarr", surface=True)
    tevol.derive(corpus, flavors=60).to_csv("flavors.csv")
    tevol.derive(corpus, classes="secondary", estimator="pseudolikelihood").to_csv("fields.csv")
    tevol.derive(corpus, classes="surface").to_csv("surface.csv")
    tevol.derive(corpus, terms="burial+distance", smoothing=1, folds=2).to_netcdf("terms.nc")
    return {
        "corpus": compute_digests(corpus),
        "energies": tevol.score(corpus, ["flavors.csv", "fields.csv"]).energy.tolist(),
        "surface_energies": tevol.score(corpus, "surface.csv").energy.tolist(),
        "term_energies": tevol.score(corpus, "terms.nc").energy.tolist(),
    }


def freeze_fits():
    """Write the saved fits and the analysis result.nc, and return their values."""
    fit = tevol.invert(open_fitted_cell(), SAVED_ESTIMATORS, save="fits").compute()
    bound = tevol.bound(open_fitted_cell(), save="fits").compute()
    arrays = {"epsilon": fit.epsilon, "stderr": fit.stderr, "bound": bound.bound}
    expected = {name: np.ravel(array).tolist() for name, array in arrays.items()}
    run_command("analyze sweep.zarr -s length=27 -s N_seq=100 -o result.nc")
    expected["result"] = compute_digests(xr.load_dataset("result.nc"))
    return expected | fit_other_ensembles()


def freeze_family():
    """Write the files of `tevol infer`, for an alignment with site fields and its structure."""
    from files_sequences import create_planted_family, format_fasta
    from helpers.peptides import write_pdb_or_skip

    sequences, atoms = create_planted_family(0, 300)
    Path("planted.fasta").write_text(format_fasta(sequences, "seq"))
    write_pdb_or_skip(Path("planted.pdb"), atoms)
    run_command("infer planted.fasta --conformation planted.pdb:A -o inferred.csv")


def copy_manual(checkout):
    """Copy the user pages in `checkout` that have code blocks, which must keep working."""
    for page_path in [checkout / "README.md", *checkout.glob("docs/**/*.md")]:
        if "```" in page_path.read_text() and page_path.name != "developing.md":
            output_path = "manual" / page_path.relative_to(checkout)
            output_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(page_path, output_path)


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    archive_stem = Path(__file__).resolve().with_name(sys.argv[2])
    sys.path += [str(checkout / "tests"), str(checkout / "tests/manual")]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        expected = freeze_stores() | freeze_potentials() | freeze_fits()
        Path("expected.json").write_text(json.dumps(expected))
        freeze_family()
        copy_manual(checkout)
        shutil.make_archive(str(archive_stem), "xztar", owner="root", group="root")
