"""Test that interpenetrating structures are rejected, and that isolated clashes are accepted."""

import numpy as np
import pytest
from helpers.peptides import build_ca_trace, build_helix, read_structure_file, write_pdb_or_skip

import tevol


def build_sheet(shift, chain, first_number=1):
    """Build a CA trace that fills a 6 x 6 square lattice, translated by `shift` in Å."""
    points = [(x if y % 2 else 5 - x, y, 0) for y in range(6) for x in range(6)]
    atoms = build_ca_trace(np.arange(36) % 20, 3.8 * np.array(points) + shift)
    return [atom._replace(chain=chain, number=atom.number + first_number - 1) for atom in atoms]


@pytest.mark.parametrize("chain", ["A", "B"])
def test_reader_rejects_overlapping_domains(tmp_path, chain):
    atoms = build_sheet((0, 0, 0), "A") + build_sheet((0, 0, 2), chain, first_number=101)
    with pytest.raises(tevol.InputError, match=r"clashes.*within 10 Å.*limit is 10"):
        read_structure_file(write_pdb_or_skip(tmp_path / "a.pdb", atoms))


def test_reader_rejects_a_short_chain_that_overlaps_a_longer_chain(tmp_path):
    atoms = build_sheet((0, 0, 0), "A") + build_sheet((0, 0, 2), "B")[:3]
    atoms += build_sheet((0, 0, -5), "A", first_number=101)
    with pytest.raises(tevol.InputError, match=r"3 of the 3 residues of chain B.*limit is 2"):
        read_structure_file(write_pdb_or_skip(tmp_path / "a.pdb", atoms))


def test_reader_accepts_a_structure_with_a_single_CA_clash(tmp_path):
    atoms = build_sheet((0, 0, 0), "A") + build_sheet((19, 19, 2), "B")
    assert len(read_structure_file(write_pdb_or_skip(tmp_path / "a.pdb", atoms)).protein) == 72


def test_rank_skips_a_clashing_model_with_a_warning(tmp_path):
    for name, x_offset in {"native": 10, "separated": 30, "overlapping": 2}.items():
        atoms = build_helix() + build_helix(chain="B", shift=(x_offset, 0, 0))
        write_pdb_or_skip(tmp_path / f"{name}.pdb", atoms)
    with pytest.warns(
        UserWarning, match=r"Skipped \S*overlapping\.pdb: the structure has steric clashes"
    ):
        ranking = tevol.rank(tmp_path, "MJ96")
    assert set(ranking.models["file"]) == {str(tmp_path / "separated.pdb")}
