"""Test that a foreign chunk raises an error, and is never read as data.

A chunk is foreign if it was written for another store, or for another key of the same store.
Format 2 detects this by chunk tags. Format 1 has no tags, so `tevol verify` recomputes values.
"""

import json
import shutil

import numpy as np
import pytest
import xarray as xr
from helpers.support import CASES_DIRECTORY

import tevol
from tevol.errors import ClusterError
from tevol.storage import root
from tevol.storage.location import Location
from tevol.storage.writer import SweepWriter
from tevol.sweep.grid import Grid
from tevol.sweep.planning import choose_layout

BASE_GRID = {"matrix": "MJ2", "T_evol": [50, 80], "length": 12, "N_seq": [10, 300]}
# This grid's only cell is large enough to be split into parts.
SPLIT_GRID = {"matrix": "MJ2", "T_evol": 80, "length": 200, "N_seq": 31_000}
# Each variant of "base" and "split" is named after the setting that it changes.
SPECS = {
    "base": tevol.Spec(grid=BASE_GRID),
    "seed": tevol.Spec(grid=BASE_GRID, seed=1),
    "T_evol": tevol.Spec(grid=BASE_GRID | {"T_evol": [20, 81]}),
    "matrix": tevol.Spec(grid=BASE_GRID | {"matrix": "gaussian:1"}),
    "split": tevol.Spec(grid=SPLIT_GRID),
    "split seed": tevol.Spec(grid=SPLIT_GRID, seed=1),
    "split matrix": tevol.Spec(grid=SPLIT_GRID | {"matrix": "MJ"}),
}
# These are the chunk key prefixes of the two cells of BASE_GRID.
FIRST_CELL = "c.0.0.0.0.0.0"
SECOND_CELL = "c.0.1.0.0.0.0"
FOREIGN_CHUNK_MESSAGE = "is from another store"


def create_format_1_root(spec, store_path):
    """Write only the root metadata of a format-1 store. A run of `spec` then uses that format."""
    grid = Grid(spec)
    attrs = grid.provenance.to_attrs() | {"chunks": json.dumps(choose_layout(grid).chunk_sizes)}
    Location.from_path(store_path).write_key(
        root.METADATA_KEY, root.encode_group_metadata(attrs | {"tevol_format_version": 1})
    )


@pytest.fixture(scope="module")
def get_reference_store(client, tmp_path_factory):
    """Return a function that returns the path of the intact store of `SPECS[spec_name]`.

    Each store is created once and cached for all tests, so a test must modify only a copy.
    """
    cache_directory = tmp_path_factory.mktemp("reference")

    def get_store(spec_name, format_version=2):
        store_path = cache_directory / f"{spec_name} {format_version}.zarr"
        if not store_path.exists():
            if format_version == 1:
                create_format_1_root(SPECS[spec_name], store_path)
            tevol.run(SPECS[spec_name], store_path, client=client, progress=False)
        return store_path

    return get_store


@pytest.fixture
def store(tmp_path):
    """Return the path of the store under test, which does not exist yet."""
    return tmp_path / "store.zarr"


def read_files(directory, *patterns):
    """Return the contents of the files that match the glob `patterns`, by key in sorted order.

    With no pattern, return every file under `directory`.
    """
    paths = (path for pattern in patterns or ["**/*"] for path in directory.glob(pattern))
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in sorted(paths)
        if path.is_file()
    }


def write_files(directory, content_by_key):
    for key, content in content_by_key.items():
        (directory / key).parent.mkdir(parents=True, exist_ok=True)
        (directory / key).write_bytes(content)


def delete_files(directory, *patterns):
    """Delete the files under `directory` that match the glob `patterns`."""
    for key in read_files(directory, *patterns):
        (directory / key).unlink()


def read_partial_copy(directory, *, include_root):
    """Return the files that an alphabetical copy of `directory` writes before `n_contacts`.

    If `include_root` is true, add the root metadata, as if the copy had started with it.
    """
    return {
        key: content
        for key, content in read_files(directory).items()
        if key < "n" or (include_root and key == "zarr.json")
    }


def find_store_errors(cli, store):
    """Run `tevol verify`, check its exit status, and return the error type of each invalid key."""
    result = cli("verify", store, "--json")
    errors_by_key = json.loads(result.out)["faults"]
    assert result.status == (1 if errors_by_key else 0)
    return errors_by_key


def assert_read_raises_foreign_error(store, **open_options):
    """Assert that loading `store` raises `InputError` for a chunk from another store."""
    with pytest.raises(tevol.InputError, match=FOREIGN_CHUNK_MESSAGE):
        tevol.open(store, **open_options).compute(scheduler="threads")


@pytest.fixture
def assert_repair_restores(cli, client, get_reference_store, store):
    """Return a function that repairs and resumes `store`, and compares it with its reference."""

    def repair_and_compare_store(spec_name, format_version=2):
        assert cli("verify", store, "--repair").status == 0
        tevol.run(SPECS[spec_name], store, client=client, progress=False)
        reference_store = get_reference_store(spec_name, format_version)
        expected_chunks = read_files(reference_store, "*/c.*", "parts/*/c.*")
        assert {key: (store / key).read_bytes() for key in expected_chunks} == expected_chunks
        assert not find_store_errors(cli, store)

    return repair_and_compare_store


@pytest.mark.very_slow
@pytest.mark.parametrize("format_version", [2, 1])
@pytest.mark.parametrize(
    ("foreign_spec_name", "include_root"), [("seed", False), ("T_evol", True), ("matrix", False)]
)
def test_partial_copy_over_another_sweep_is_detected_and_repaired(
    get_reference_store,
    store,
    cli,
    assert_repair_restores,
    foreign_spec_name,
    include_root,
    format_version,
):
    shutil.copytree(get_reference_store("base", format_version), store)
    foreign_store = get_reference_store(foreign_spec_name, format_version)
    write_files(store, read_partial_copy(foreign_store, include_root=include_root))
    if format_version == 2:
        assert_read_raises_foreign_error(store)
        assert cli("analyze", store, "--estimator", "loops").status == 2
    assert find_store_errors(cli, store)
    assert_repair_restores(foreign_spec_name if include_root else "base", format_version)


@pytest.mark.parametrize(("format_version", "foreign_format_version"), [(1, 2), (2, 1)])
def test_open_and_verify_report_a_chunk_of_another_format_version_as_foreign(
    get_reference_store, store, cli, format_version, foreign_format_version
):
    shutil.copytree(get_reference_store("base", format_version), store)
    foreign_store = get_reference_store("seed", foreign_format_version)
    write_files(store, read_files(foreign_store, f"counts/{FIRST_CELL}*"))
    assert_read_raises_foreign_error(store)
    assert find_store_errors(cli, store) == {f"counts/{FIRST_CELL}.0.0.0": "foreign"}


def test_foreign_root_metadata_is_detected_and_repaired(
    get_reference_store, store, cli, assert_repair_restores
):
    shutil.copytree(get_reference_store("base"), store)
    write_files(store, read_files(get_reference_store("seed"), "zarr.json"))
    assert_read_raises_foreign_error(store)
    assert find_store_errors(cli, store) == {"zarr.json": "foreign"}
    assert_repair_restores("base")


@pytest.mark.slow
@pytest.mark.parametrize(("format_version", "truncated_key"), [(2, "zarr.json"), (1, "T_evol/c.0")])
def test_repair_finds_foreign_chunks_despite_a_truncated_file(
    get_reference_store, store, assert_repair_restores, format_version, truncated_key
):
    shutil.copytree(get_reference_store("base", format_version), store)
    foreign_chunks = read_files(get_reference_store("matrix", format_version), f"*/{SECOND_CELL}*")
    write_files(store, foreign_chunks | {truncated_key: b"{"})
    assert_repair_restores("base", format_version)


@pytest.mark.slow
def test_swapped_chunks_are_detected_and_repaired(
    get_reference_store, store, cli, assert_repair_restores
):
    shutil.copytree(get_reference_store("base"), store)
    source_keys = {
        f"counts/{FIRST_CELL}.0.0.0": f"counts/{SECOND_CELL}.0.0.0",
        f"rhat/{FIRST_CELL}": f"ess/{FIRST_CELL}",
    }
    source_keys |= {source: target for target, source in source_keys.items()}
    write_files(
        store, {target: (store / source).read_bytes() for target, source in source_keys.items()}
    )
    assert_read_raises_foreign_error(store)
    assert find_store_errors(cli, store) == dict.fromkeys(source_keys, "foreign")
    assert_repair_restores("base")


@pytest.mark.parametrize("format_version", [2, 1])
def test_read_and_write_raise_after_the_store_is_deleted_or_replaced(
    get_reference_store, store, client, format_version
):
    shutil.copytree(get_reference_store("base", format_version), store)
    dataset = tevol.open(store)
    location = Location.from_path(store)
    writer = SweepWriter(location, root.RootMetadata.from_location(location))

    shutil.rmtree(store)
    for variable_name in ("counts", "done", "epsilon_true"):
        with pytest.raises(tevol.InputError, match="is missing"):
            dataset[variable_name].compute(scheduler="threads")

    shutil.copytree(get_reference_store("seed"), store)
    with pytest.raises(tevol.InputError, match="open it again"):
        dataset.counts.compute(scheduler=client)
    with pytest.raises(ClusterError, match="replaced"):
        writer.commit_tile((slice(0, 1),) * 6, {(0,) * 6: {"rhat": 1.0}})
    assert read_files(store) == read_files(get_reference_store("seed"))


@pytest.mark.parametrize("format_version", [2, 1])
def test_repair_removes_foreign_counts_from_an_unfinished_cell(
    get_reference_store, store, cli, format_version
):
    shutil.copytree(get_reference_store("base", format_version), store)
    delete_files(store, f"*/{SECOND_CELL}*")
    foreign_store = get_reference_store("seed", format_version)
    write_files(store, read_files(foreign_store, f"counts/{SECOND_CELL}*"))
    if format_version == 2:
        assert_read_raises_foreign_error(store, partial=True)
    assert f"counts/{SECOND_CELL}.0.0.0" in find_store_errors(cli, store)
    cli("verify", store, "--repair")
    assert tevol.open(store, partial=True).counts.sel(T_evol=80).isnull().all()


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("format_version", "foreign_spec_name"), [(2, "split seed"), (1, "split matrix")]
)
def test_foreign_part_of_an_unfinished_cell_is_detected_and_repaired(
    get_reference_store, store, cli, assert_repair_restores, format_version, foreign_spec_name
):
    shutil.copytree(get_reference_store("split", format_version), store)
    delete_files(store, f"*/{FIRST_CELL}", "counts/c.*")
    foreign_store = get_reference_store(foreign_spec_name, format_version)
    write_files(store, read_files(foreign_store, f"**/{FIRST_CELL}.1*"))
    if format_version == 2:
        assert_read_raises_foreign_error(store, partial=True)
    assert f"sequences/{FIRST_CELL}.1.0" in find_store_errors(cli, store)
    assert_repair_restores("split", format_version)


def test_run_raises_instead_of_summing_foreign_partial_counts(get_reference_store, store, client):
    shutil.copytree(get_reference_store("split"), store)
    delete_files(store, f"*/{FIRST_CELL}", "counts/c.*")
    foreign_store = get_reference_store("split seed")
    write_files(store, read_files(foreign_store, f"parts/counts/{FIRST_CELL}.1*"))
    with pytest.raises(tevol.SweepError, match=FOREIGN_CHUNK_MESSAGE):
        tevol.run(SPECS["split"], store, client=client)


@pytest.mark.slow
def test_repair_deletes_stale_chunks_of_a_larger_store_without_resampling(
    get_reference_store, small_store, store, cli
):
    for source_store in (small_store, get_reference_store("split"), get_reference_store("base")):
        write_files(store, read_files(source_store))
    out_of_bounds_failures = root.encode_group_metadata({"a cause": [[1, 1, 0, 1, 2, 2]]})
    write_files(store, {"failures/zarr.json": out_of_bounds_failures})
    assert set(find_store_errors(cli, store).values()) == {"foreign"}
    assert cli("verify", store, "--repair").status == 0
    assert not find_store_errors(cli, store)
    xr.testing.assert_identical(tevol.open(store), tevol.open(get_reference_store("base")))

    delete_files(store, f"*/{FIRST_CELL}*")
    assert not find_store_errors(cli, store)
    assert "Sequences stored: 300 of 600" in cli("status", store).out


@pytest.mark.slow
def test_invert_does_not_reuse_a_saved_fit_after_the_store_is_replaced(
    get_reference_store, store, tmp_path
):
    def fit_epsilon(store_path, **invert_options):
        cell = tevol.open(store_path).sel(T_evol=80, N_seq=300)
        return tevol.invert(cell, "pseudolikelihood", **invert_options).epsilon.compute()

    save_directory = tmp_path / "fits"
    shutil.copytree(get_reference_store("base"), store)
    original_epsilon = fit_epsilon(store, save=save_directory)
    assert read_files(save_directory)

    foreign_store = get_reference_store("seed")
    write_files(store, read_files(foreign_store, "counts/c.*"))
    with pytest.raises(tevol.InputError, match=FOREIGN_CHUNK_MESSAGE):
        fit_epsilon(store, save=save_directory)

    write_files(store, read_files(foreign_store))
    replaced_epsilon = fit_epsilon(store, save=save_directory)
    assert not replaced_epsilon.equals(original_epsilon)
    xr.testing.assert_allclose(replaced_epsilon, fit_epsilon(foreign_store))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
def test_xarray_copy_opens_but_is_rejected_by_repair_and_reuse(get_reference_store, store, cli):
    reference_store = get_reference_store("base")
    tevol.open(reference_store).to_zarr(store)
    xr.testing.assert_identical(tevol.open(store), tevol.open(reference_store))
    original_files = read_files(store)
    assert "a copy saved by xarray" in cli("verify", store, "--repair").err
    assert read_files(store) == original_files
    with pytest.raises(tevol.InputError, match="a copy saved by xarray"):
        tevol.run(SPECS["base"], "new.zarr", reuse=store)


@pytest.mark.parametrize(
    ("foreign_spec_name", "key_pattern"),
    [
        ("T_evol", f"*/{FIRST_CELL}*"),  # a complete cell, sampled at another temperature
        ("matrix", f"*/{SECOND_CELL}*"),
        ("seed", f"energy/{SECOND_CELL}*"),
        ("split", f"*/{FIRST_CELL}*"),  # chunks with another shape
        ("split", "T_evol/c.0"),
    ],
)
def test_verify_detects_inconsistent_values_in_format_1(
    get_reference_store, store, cli, foreign_spec_name, key_pattern
):
    shutil.copytree(get_reference_store("base", 1), store)
    write_files(store, read_files(get_reference_store(foreign_spec_name, 1), key_pattern))
    assert set(find_store_errors(cli, store).values()) == {"inconsistent"}


@pytest.mark.slow
def test_verify_accepts_a_valid_format_1_store(peptide_files, store, cli, client):
    """Cover nonexistent cells, PDB conformations, a threshold E_c and N_seq=1.

    The stores in tests/released cover more cases.
    """
    conformation_files = [
        str(peptide_files / "p00.pdb"),
        str(peptide_files / "p01.pdb"),
        str(CASES_DIRECTORY / "fold48.csv"),
        str(peptide_files / "p08.pdb"),
    ]
    grid = {"matrix": "MJ2", "T_evol": 80, "conformation": conformation_files, "N_seq": 1}
    spec = tevol.Spec(grid=grid, E_c=0)
    create_format_1_root(spec, store)
    assert not tevol.run(spec, store, client=client).exists.all()
    assert not find_store_errors(cli, store)


@pytest.fixture(scope="module")
def reversed_corpus(peptide_files, client, tmp_path_factory):
    """Return a corpus with the shape of `peptide_corpus`, and its structures in reverse order."""
    corpus_path = tmp_path_factory.mktemp("reversed") / "reversed.zarr"
    tevol.survey(sorted(peptide_files.iterdir())[::-1], corpus_path, client=client, progress=False)
    return corpus_path


@pytest.mark.slow
@pytest.mark.parametrize("include_root", [False, True])
def test_derive_and_verify_detect_a_partial_copy_over_another_corpus(
    peptide_corpus, reversed_corpus, store, cli, include_root
):
    shutil.copytree(peptide_corpus, store)
    write_files(store, read_partial_copy(reversed_corpus, include_root=include_root))
    with pytest.raises(tevol.InputError, match=FOREIGN_CHUNK_MESSAGE):
        tevol.derive(store)
    assert set(find_store_errors(cli, store).values()) == {"foreign"}


@pytest.mark.slow
def test_survey_restores_a_corpus_with_swapped_chunks(
    reversed_corpus, peptide_files, store, cli, client
):
    shutil.copytree(reversed_corpus, store)
    source_keys = {"number/c.0": "position/c.0", "position/c.0": "number/c.0"}
    write_files(
        store, {target: (store / source).read_bytes() for target, source in source_keys.items()}
    )
    assert find_store_errors(cli, store) == dict.fromkeys(source_keys, "foreign")

    # Add an out-of-bounds chunk, like one that remains from a larger corpus.
    write_files(store, {"letters/c.7": (store / "letters/c.0").read_bytes()})
    assert "Run the survey again" in cli("verify", store, "--repair").err
    restored_corpus = tevol.survey(sorted(peptide_files.iterdir())[::-1], store, client=client)
    xr.testing.assert_identical(restored_corpus, tevol.open_corpus(reversed_corpus))
    assert not find_store_errors(cli, store)


def test_corpus_read_raises_after_deletion_replacement_or_root_truncation(
    peptide_corpus, reversed_corpus, store, cli
):
    shutil.copytree(peptide_corpus, store)
    corpus = tevol.open_corpus(store)

    shutil.rmtree(store)
    with pytest.raises(tevol.InputError, match="is missing"):
        corpus.letters.compute()

    shutil.copytree(reversed_corpus, store)
    with pytest.raises(tevol.InputError, match="open it again"):
        corpus.letters.compute()

    write_files(store, {"zarr.json": (store / "zarr.json").read_bytes()[:500]})
    with pytest.raises(tevol.InputError, match=r"zarr\.json is damaged"):
        tevol.open_corpus(store)
    assert find_store_errors(cli, store) == {"zarr.json": "damaged"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
def test_corpus_round_trips_through_xarray(peptide_corpus, store):
    corpus = tevol.open_corpus(peptide_corpus)
    np.testing.assert_array_equal(xr.open_zarr(peptide_corpus).atom_xyz, corpus.atom_xyz)
    corpus.to_zarr(store)
    xr.testing.assert_identical(tevol.open_corpus(store), corpus)
