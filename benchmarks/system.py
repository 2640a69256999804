"""Define the benchmark system, a Gaussian matrix on an 80-mer at T_evol = 30, and write specs."""

import json
import sys
from pathlib import Path

CASES_DIRECTORY = Path(__file__).absolute().parent.parent / "tests" / "cases"
MATRIX_PATH = str(CASES_DIRECTORY / "warm.csv")
FOLD_PATH = str(CASES_DIRECTORY / "fold80.csv")
T_EVOL = 30
GAUSSIAN_MATRICES = [f"gaussian:{seed}" for seed in range(10)]
TEVOL_COMMAND = [sys.executable, "-m", "tevol"]


def write_spec(directory: Path, N_seq: int, matrix: str = MATRIX_PATH, seed: int = 0) -> Path:
    """Write a spec for one cell of the benchmark system in `directory`, and return its path."""
    grid = {"matrix": matrix, "conformation": FOLD_PATH, "T_evol": T_EVOL, "N_seq": N_seq}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in grid.items())
    spec_path = directory / "spec.toml"
    spec_path.write_text(f"seed = {seed}\n[grid]\n" + "".join(lines))
    return spec_path


def write_small_cells_spec(directory: Path, cell_count: int) -> Path:
    """Write a spec for `cell_count` cells of 100 27-mers in `directory`, and return its path.

    `cell_count` must be a multiple of 1,000.
    """
    spec_path = directory / f"{cell_count}.toml"
    spec_path.write_text(
        f"[grid]\nmatrix = {GAUSSIAN_MATRICES}\n"
        "T_evol = [50, 60, 70, 80]\nlength = 27\nN_seq = 100\n"
        f"conformation = {list(range(25))}\nreplica = {list(range(cell_count // 1000))}\n"
    )
    return spec_path
