"""Test which files of a directory `list_sources` treats as structures."""

import gzip

import pytest
from helpers.peptides import build_helix, format_pdb, read_structure_file, write_pdb_or_skip

from tevol.structures.sources import list_sources

PDB_TEXT = format_pdb(build_helix())
CASP_TEXT = f"PFRMAT TS\nTARGET T0001\nMODEL  1\nPARENT N/A\n{PDB_TEXT}TER\nEND\n"


@pytest.mark.filterwarnings("error")
def test_list_sources_detects_structures_without_a_standard_extension(tmp_path):
    for name in ("T0001TS002_1", "T0001TS002_2-D1", "T0001TS003_1.txt"):
        write_pdb_or_skip(tmp_path / name, CASP_TEXT)
    for name in ("Server_TS1", "decoy.0001", "run.pdb/a.pdb"):
        write_pdb_or_skip(tmp_path / name, PDB_TEXT)
    (tmp_path / "T0001TS004_1.gz").write_bytes(gzip.compress(CASP_TEXT.encode()))
    sources = list_sources(tmp_path)
    sequences = [read_structure_file(source.path).protein.sequence for source in sources]
    assert sequences == ["MKELAEKLWRAMG"] * 7


def test_list_sources_omits_and_warns_about_hidden_and_unrecognized_files(tmp_path):
    for name in ("a.pdb", "a.pdb.bak", "a.pdb~", "a.pqr", ".hidden/a.pdb"):
        write_pdb_or_skip(tmp_path / name, PDB_TEXT)
    write_pdb_or_skip(tmp_path / "README", "ATOM records only\n")
    write_pdb_or_skip(tmp_path / "T0001RR002_1", "PFRMAT RR\n")
    write_pdb_or_skip(tmp_path / "damaged.gz", "not gzip")
    with pytest.warns(
        UserWarning, match=r"ignoring 7 hidden or unrecognized file\(s\), such as a\.pdb\.bak"
    ):
        assert [source.stem for source in list_sources(tmp_path)] == ["a"]
