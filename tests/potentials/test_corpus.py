"""Tests of `tevol.survey`: corpus storage, structure filters, PISCES lists and exclusion lists."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import xarray as xr
from helpers.peptides import (
    build_helix,
    build_random_peptide,
    read_structure_file,
    write_pdb_or_skip,
)
from helpers.support import read_directory_contents

import tevol
from tevol.potentials.corpus import iter_proteins
from tevol.potentials.entry_lists import ExclusionList, select_pisces_sources
from tevol.storage.corpus import CORPUS_CHUNK_SIZES, CorpusWriter
from tevol.storage.location import Location
from tevol.structures.dssp import attach_secondary_structure
from tevol.structures.sources import StructureSource


@pytest.fixture
def run_survey(cli, client):
    """Return a function that runs `tevol survey`, and replaces the corpus c.zarr."""

    def run_survey_command(*arguments):
        shutil.rmtree("c.zarr", ignore_errors=True)
        return cli("survey", *arguments, "-o", "c.zarr", "--scheduler", client.scheduler.address)

    return run_survey_command


@pytest.fixture
def pdb_entries(tmp_path):
    """Write three entries under pdb/, which the tests identify by their residue counts.

    1abc has 43 residues (30 in chain A and 13 in chain B), 2xyz has 40 and 3defA has 20.
    """
    write_pdb_or_skip(
        tmp_path / "pdb/1abc.pdb",
        build_random_peptide(0, 30) + build_helix(chain="B", shift=(50, 0, 0)),
    )
    write_pdb_or_skip(tmp_path / "pdb/xy/pdb2xyz.ent", build_random_peptide(1, 40))
    write_pdb_or_skip(tmp_path / "pdb/3defA.pdb", build_random_peptide(2, 20))


def read_residue_counts():
    """Return the number of residues of each structure in the corpus c.zarr."""
    return tevol.open_corpus("c.zarr").n_residues.values.tolist()


@pytest.mark.very_slow
def test_corpus_round_trips_proteins_across_chunk_boundaries(
    peptide_files, client, tmp_path, monkeypatch
):
    for dim, chunk_size in {"structure": 7, "residue": 500, "atom": 3001}.items():
        monkeypatch.setitem(CORPUS_CHUNK_SIZES, dim, chunk_size)
    corpus = tevol.survey(peptide_files, tmp_path / "c.zarr", client=client, progress=False)
    assert xr.open_zarr(tmp_path / "c.zarr").sizes == corpus.sizes
    proteins = list(iter_proteins(corpus.isel(structure=slice(1, None, 3))))
    expected_names = list(map(str, sorted(peptide_files.iterdir())[1::3]))
    assert [protein.name for protein in proteins] == expected_names
    for protein in proteins:
        expected = attach_secondary_structure(read_structure_file(protein.name).protein)
        np.testing.assert_equal(dataclasses.asdict(protein), dataclasses.asdict(expected))


@pytest.mark.usefixtures("pdb_entries")
def test_survey_reports_unreadable_file_and_stores_readable_files(run_survey, tmp_path):
    write_pdb_or_skip(tmp_path / "pdb/bad.pdb.gz", "not zipped")
    shutil.copy("pdb/1abc.pdb", "pdb/copy.pdb")
    result = run_survey("pdb", "--json")
    assert result.status == 1
    assert "Skipped pdb/bad.pdb.gz: cannot read it" in result.err
    skip_records = json.loads(result.out)["skipped"]
    assert [record["kind"] for record in skip_records] == ["unreadable", "duplicate"]
    assert read_residue_counts() == [43, 20, 40]

    missing_chain_result = run_survey("pdb/1abc.pdb:C")
    assert missing_chain_result.status == 2
    assert not (tmp_path / "c.zarr").exists()
    assert "the file has A, B" in missing_chain_result.err


@pytest.mark.very_slow
@pytest.mark.usefixtures("pdb_entries")
@pytest.mark.parametrize(
    "header",
    [
        "PDBchain   len  method   resol   rfac  freerfac",
        "IDs length Exptl. resolution R-factor FreeRvalue",
    ],
)
def test_survey_selects_pisces_chains_and_applies_filters(run_survey, tmp_path, header):
    rows = "1ABCB 13 XRAY 1.5 0.2 NA\n2XYZA 40 XRAY 2.5 0.2 0.3\n\n"
    rows += "3DEFA 20 XRAY 1.0 0.4 NA\n9ZZZA 9 NMR NA NA NA"
    write_pdb_or_skip(tmp_path / "list", f"{header}\n{rows}\n")
    result = run_survey("pdb", "--pisces", "list")
    assert result.status == 0
    assert read_residue_counts() == [13, 40, 20]
    assert "has no file: 1 (9ZZZA)" in result.out
    for option, limit, expected_counts in (
        ("--max-resolution", 1.8, [13, 20]),
        ("--max-r-factor", 0.3, [13, 40]),
        ("--min-length", 20, [40, 20]),
    ):
        run_survey("pdb", "--pisces", "list", option, limit)
        assert read_residue_counts() == expected_counts
    assert "resolution is not stated" in run_survey("pdb", "--max-resolution", 2).err


@pytest.mark.slow
@pytest.mark.usefixtures("pdb_entries")
@pytest.mark.parametrize(
    ("list_text", "expected_counts"),
    [
        ("2XYZ\n", [43, 20]),
        ("Membrane proteins\n1abc_B, 3DEFA\n", [30, 40]),
        ("# no\n3defA.pdb;porin\n1ABC", [40]),
    ],
)
def test_survey_omits_excluded_entries_and_chains(run_survey, tmp_path, list_text, expected_counts):
    run_survey("pdb", "--exclude", write_pdb_or_skip(tmp_path / "exclude.txt", list_text))
    assert read_residue_counts() == expected_counts


# All of these names refer to the PDB entry 1abc.
ENTRY_NAME_VARIANTS = [
    *("1abc", "1ABC.pdb", "pdb1abc.ent.gz", "pdb_00001abc", "PDB_00001ABC.cif", "1abc_final.pdb"),
    *("1abc-assembly1.cif.gz", "1abc.pdb1", "pdb_00001abc_xyz_v1-2.cif.gz", "1abc_updated.cif"),
]
UNRELATED_FILE_NAMES = [
    "1abd.pdb",
    "pdb_10021abc.cif",
    "pdb_10021abc_xyz_v1-2.cif",
    "1abcdefgh.pdb",
    "x1abc.pdb",
]


def apply_exclusion_list(directory, list_text, file_names):
    """Match `file_names`, relative to `directory`, against an exclusion list with `list_text`.

    Return the excluded chains of each file that has any, and the ExclusionList. Chain names are in
    lower case, and "" stands for all chains.
    """
    exclusion_list = ExclusionList(write_pdb_or_skip(directory / "exclude.txt", list_text))
    chains_by_file = {}
    for file_name in file_names:
        source = StructureSource.from_name(file_name, directory)
        if chains := exclusion_list.find_excluded_chains(source):
            chains_by_file[file_name] = chains
    return chains_by_file, exclusion_list


@pytest.mark.parametrize("entry_name", ENTRY_NAME_VARIANTS)
def test_exclusion_and_pisces_lists_match_every_entry_name_variant(tmp_path, entry_name):
    entry_files = [*ENTRY_NAME_VARIANTS]
    entry_files += ["1abcA.pdb", "1abc_B_clean.pdb", "1abc_min.pdb", "1abcA00.pdb"]
    chains_by_file, _ = apply_exclusion_list(
        tmp_path, entry_name, entry_files + UNRELATED_FILE_NAMES
    )
    assert chains_by_file == {file_name: {""} for file_name in entry_files}
    chains_by_file, _ = apply_exclusion_list(tmp_path, "1abc_B", [entry_name])
    assert chains_by_file == {entry_name: {"b"}}
    for chain_id in ("1ABCA", "pdb_00001abcA", "pdb_00001abc_A"):
        list_path = write_pdb_or_skip(tmp_path / "list", f"{chain_id} 90 XRAY 1.5 0.2 0.3")
        sources = list(map(StructureSource.from_name, [*UNRELATED_FILE_NAMES, entry_name]))
        [selected_source], _ = select_pisces_sources(list_path, sources)
        assert selected_source.name == f"{entry_name}:A"


@pytest.mark.parametrize(
    ("list_text", "expected"),
    [
        ("pdb_10021abc", {"pdb_10021abc.cif": {""}, "pdb_10021abc_final.cif": {""}}),
        ("1abc_model2.pdb", {"1abc_model2.pdb": {""}}),
        ("1000", {"1000.pdb": {""}}),
        ("My model.cif", {"my model.pdb": {""}}),
        ("2xyz:A,B", {"2xyz.cif": {"a", "b"}, "2xyzB.pdb": {""}}),
    ],
)
def test_exclusion_list_matches_named_file_but_not_similar_file_names(
    tmp_path, list_text, expected
):
    file_names = ["pdb_10021abc.cif", "pdb_10021abc_final.cif"]
    file_names += ["1abc_model1.pdb", "1abc_model2.pdb", "1000.pdb", "10001.pdb", "1000_2.pdb"]
    file_names += ["my model.pdb", "2xyz.cif", "2xyzB.pdb", "2xyzC.pdb"]
    chains_by_file, _ = apply_exclusion_list(tmp_path, list_text, file_names)
    assert chains_by_file == expected


@pytest.mark.parametrize(
    ("list_text", "expected"),
    [
        ("multi.pdb#2", {"multi.pdb#2": {""}}),
        ("multi.pdb#1:B # bent", {"multi.pdb": {"b"}}),
        ("multi.pdb #2", {"multi.pdb": {""}, "multi.pdb#2": {""}}),
        ("v/run1/model.pdb", {"v/run1/model.pdb": {""}}),
        ("run2\\model:A", {"v/run2/model.pdb": {"a"}}),
        ("un1/model.pdb", {}),
        ("V\\Run1\\Model.pdb", {"v/run1/model.pdb": {""}}),
        ("./model.pdb", {"model.pdb": {""}}),
        ("old/5tim.pdb", {"old/5tim.pdb": {""}}),
        ("5TIM B", {"5tim.cif": {"b"}, "old/5tim.pdb": {"b"}}),
        ("pdb,chain\n5TIM,A,B", {"5tim.cif": {"a", "b"}, "old/5tim.pdb": {"a", "b"}}),
    ],
)
def test_exclusion_list_excludes_only_the_named_model_directory_and_chain(
    tmp_path, monkeypatch, list_text, expected
):
    monkeypatch.chdir(tmp_path)
    file_names = ["multi.pdb", "multi.pdb#2", "model.pdb", "v/run1/model.pdb", "v/run2/model.pdb"]
    file_names += ["5tim.cif", "old/5tim.pdb"]
    chains_by_file, _ = apply_exclusion_list(tmp_path, list_text, file_names)
    assert chains_by_file == expected


@pytest.mark.parametrize("list_text", ["5TIM B isomerase", "5TIM,2", "5TIM AAA"])
def test_exclusion_list_warns_about_comment_that_may_be_chain_name(tmp_path, list_text):
    chains_by_file, exclusion_list = apply_exclusion_list(tmp_path, list_text, ["5tim.cif"])
    assert chains_by_file == {"5tim.cif": {""}}
    with pytest.warns(UserWarning, match="every chain of these is excluded: 5TIM"):
        exclusion_list.warn_about_unused_items()


@pytest.mark.usefixtures("pdb_entries")
def test_exclusion_list_warns_about_unused_names(tmp_path):
    _, unmatched_list = apply_exclusion_list(
        tmp_path, "1abc_B\n1abc_C\n3defB\n9zzz", ["pdb/1abc.pdb", "pdb/3defA.pdb"]
    )
    with pytest.warns(UserWarning, match="3 of its names .*: 1abc_C, 3defB, 9zzz"):
        unmatched_list.warn_about_unused_items()
    _, one_line_list = apply_exclusion_list(tmp_path, "first, second", ["first.pdb", "second.pdb"])
    with pytest.warns(UserWarning, match="not excluded: second"):
        one_line_list.warn_about_unused_items()


@pytest.mark.usefixtures("pdb_entries")
def test_survey_function_warns_about_unmatched_exclusion(tmp_path, client):
    list_path = write_pdb_or_skip(tmp_path / "exclude.txt", "9zzz")
    with pytest.warns(UserWarning, match="exclude nothing: 9zzz"):
        tevol.survey(tmp_path / "pdb", tmp_path / "c.zarr", exclude=list_path, client=client)


def test_select_pisces_sources_prefers_untagged_file_and_rejects_ties_and_malformed_rows(tmp_path):
    list_path = write_pdb_or_skip(tmp_path / "list", "1ABCA,90,XRAY,,0.2,0.3")
    sources = list(
        map(StructureSource.from_name, ["1abc-assembly1.cif", "1abc-assembly2.cif", "1abc.cif"])
    )
    [selected_source], _ = select_pisces_sources(list_path, sources)
    assert selected_source.name == "1abc.cif:A"
    assert np.isnan(selected_source.resolution)
    assert selected_source.r_factor == 0.2
    with pytest.raises(tevol.InputError, match="are both files of an entry"):
        select_pisces_sources(list_path, sources[:2])
    # A spreadsheet can convert an ID to a number, or write decimal commas.
    for corrupted_row in ("1.00E+10,90,XRAY,1.5,0.2,0.3", "2XYZA,90,XRAY,1,5,0,2,0,3"):
        write_pdb_or_skip(list_path, f"{corrupted_row}\n1ABCA,90,XRAY,1.5,0.2,0.3")
        with pytest.raises(tevol.InputError, match="line 1: expected a chain"):
            select_pisces_sources(list_path, sources)


def test_commands_reject_existing_corpus_output_and_wrong_store_type(
    cli, peptide_corpus, peptide_files, small_store
):
    original_contents = read_directory_contents(peptide_corpus)
    assert "a corpus already exists" in cli("survey", peptide_files, "-o", peptide_corpus).err
    assert "exists and is not a corpus" in cli("survey", peptide_files, "-o", small_store).err
    assert "a corpus of structures, not a sweep" in cli("status", peptide_corpus).err
    assert "not a corpus" in cli("derive", small_store, "-o", "p.csv").err
    assert read_directory_contents(peptide_corpus) == original_contents


def test_unfinished_corpus_fails_to_open_and_can_be_overwritten(peptide_files, client, tmp_path):
    interrupted_writer = CorpusWriter(Location.from_path(tmp_path / "c.zarr"), {})
    residue_codes = np.zeros(CORPUS_CHUNK_SIZES["residue"], np.uint8)
    interrupted_writer.append_rows({"letters": residue_codes})
    with pytest.raises(tevol.InputError, match="did not finish"):
        tevol.open_corpus(tmp_path / "c.zarr")
    corpus = tevol.survey(peptide_files, tmp_path / "c.zarr", client=client, progress=False)
    assert corpus.sizes["residue"] == corpus.n_residues.sum()
    with pytest.raises(tevol.InputError, match="another survey"):
        interrupted_writer.append_rows({"letters": residue_codes})


def test_derive_rejects_residue_selection_and_missing_chunk(peptide_corpus, tmp_path):
    with pytest.raises(tevol.InputError, match="only along `structure`"):
        tevol.derive(tevol.open_corpus(peptide_corpus).isel(residue=slice(100, None)))
    shutil.copytree(peptide_corpus, tmp_path / "c.zarr")
    (tmp_path / "c.zarr/position/c.0").unlink()
    with pytest.raises(tevol.InputError, match=r"position/c\.0 is missing"):
        tevol.derive(tmp_path / "c.zarr")
