"""Test the datasets that come from a user's sequences, or from combining several sweeps."""

import json
import re
import shutil
from pathlib import Path

import dask.array
import numpy as np
import pytest
import xarray as xr

import tevol
from tevol import InputError
from tevol.alphabet import AMINO_ACIDS
from tevol.analysis.validation import get_spec_dict
from tevol.model.matrices import resolve_matrix
from tevol.storage.concatenation import restore_store_schema

BASE_GRID = {"matrix": "MJ", "T_evol": [40, 60], "conformation": [0, 1], "N_seq": [50, 200]}
MOVES_BY_FILE_NAME = {"a8.txt": "RULFRDL", "a12.txt": "RRULLFRRDLL", "b12.txt": "RRFLLURRBLL"}
# Each function combines a list of stores along `length`. Only the first is part of tevol.
COMBINE_FUNCTIONS = {
    "open": tevol.open,
    "concat": lambda stores: xr.concat(map(tevol.open, stores), "length", "all", join="outer"),
    "merge": lambda stores: xr.merge(map(tevol.open, stores), "no_conflicts", "outer"),
    "by_coords": lambda stores: xr.combine_by_coords(
        list(map(tevol.open, stores)), "no_conflicts", "all", join="outer", combine_attrs="override"
    ),
}


def decode_sequences(residue_codes):
    """Convert `residue_codes` (sequence, site) to strings of one-letter codes."""
    return ["".join(AMINO_ACIDS[code] for code in row) for row in np.asarray(residue_codes)]


@pytest.fixture(scope="module")
def cell():
    """Return a cell of 300 sequences, each of which has every amino acid once."""
    return tevol.sample("MJ", length=20, T_evol=30, composition="uniform", N_seq=[40, 300])


@pytest.fixture(scope="module")
def get_store(client, tmp_path_factory):
    """Return a function that runs a variant of `BASE_GRID` once, and returns its store path.

    Its `settings` are top-level keys of the spec, and its keyword arguments override grid axes.
    """
    cache_directory = tmp_path_factory.mktemp("sweeps")
    store_cache = {}

    def get_or_run_sweep(settings=None, **axes):
        cache_key = repr((settings, axes))
        if cache_key not in store_cache:
            store_cache[cache_key] = cache_directory / f"{len(store_cache)}.zarr"
            spec = tevol.Spec(grid=BASE_GRID | axes, **({"seed": 3} | (settings or {})))
            tevol.run(spec, store_cache[cache_key], client=client, progress=False)
        return store_cache[cache_key]

    return get_or_run_sweep


@pytest.fixture(scope="module")
def fold_files(tmp_path_factory):
    """Return the paths of one conformation file of 8 residues, and then two of 12."""
    directory = tmp_path_factory.mktemp("folds")
    for file_name, moves in MOVES_BY_FILE_NAME.items():
        (directory / file_name).write_text(moves)
    return [str(directory / file_name) for file_name in MOVES_BY_FILE_NAME]


def assert_equal_values_and_dtypes(actual, expected):
    """Assert that two datasets are equal. Only the dtypes of strings may differ."""
    xr.testing.assert_equal(actual, expected)
    for name, variable in expected.variables.items():
        assert actual[name].dtype == variable.dtype or variable.dtype.kind in "UO", name


@pytest.mark.slow
def test_from_sequences_reconstructs_a_sampled_cell(cell):
    rebuilt_cell = tevol.from_sequences(cell.sequences, 0, T_evol=30, matrix="MJ", N_seq=[40, 300])
    sampler_variables = ["rhat", "ess", "burn_in", "thinning", "phases", "rungs"]
    assert rebuilt_cell[sampler_variables].to_dataarray().isnull().all()
    assert rebuilt_cell.composition == "fixed"
    excluded_variables = [*sampler_variables, "composition"]
    assert_equal_values_and_dtypes(
        rebuilt_cell.drop_vars(excluded_variables), cell.drop_vars(excluded_variables)
    )

    xr.testing.assert_equal(
        tevol.thread(rebuilt_cell).P_nat.variable, tevol.thread(cell).P_nat.variable
    )
    folding_result = tevol.folding(rebuilt_cell)
    assert folding_result.folders.item() == tevol.folding(cell).folders.item()
    assert 0 < folding_result.folders_stderr < 0.5 / 300**0.5
    assert tevol.refolding(rebuilt_cell, "MJ", sequences=20).refolded == 1


@pytest.mark.slow
def test_from_sequences_accepts_strings_arrays_and_padded_arrays(cell, get_store):
    strings = decode_sequences(cell.sequences)
    residue_codes = cell.sequences.values
    lowercase_generator = (string.lower() for string in strings)
    for sequences in (
        strings,
        lowercase_generator,
        np.array(strings),
        residue_codes.tolist(),
        residue_codes.astype(int),
        cell.sequences.T,
    ):
        counts = tevol.from_sequences(sequences, 0, T_evol=30).counts
        np.testing.assert_array_equal(counts, cell.counts.sel(N_seq=[300]))

    padded_cell = tevol.open(get_store(length=[12, 16])).sel(T_evol=40, length=12, conformation=1)
    rebuilt_cell = tevol.from_sequences(padded_cell.sequences, 1, T_evol=40, N_seq=50)
    assert rebuilt_cell.sequences.shape == (50, 12)
    np.testing.assert_array_equal(
        rebuilt_cell.counts.squeeze(), padded_cell.counts.sel(N_seq=50).squeeze()
    )


def test_folding_functions_raise_for_a_cell_without_a_true_matrix(cell):
    cell_without_matrix = tevol.from_sequences(cell.sequences, 0, T_evol=30)
    assert not {"epsilon_true", "energy", "matrix"} & set(cell_without_matrix.variables)
    np.testing.assert_allclose(tevol.thread(cell_without_matrix, "MJ").energy, cell.energy)
    for folding_function in (tevol.thread, tevol.folding, tevol.refolding):
        with pytest.raises(InputError, match=r"a `matrix` to tevol\.from_sequences"):
            folding_function(cell_without_matrix)


def test_from_sequences_detects_fixed_composition_only_if_distinct_sequences_all_match(cell):
    def detect_residue_counts(sequences, **options):
        """Return the count of each amino acid, or NaN if the composition is free."""
        return tevol.from_sequences(sequences, 0, T_evol=30, **options).residues

    strings = decode_sequences(cell.sequences)
    assert (detect_residue_counts(strings) == 1).all()
    assert detect_residue_counts(strings, composition="free").isnull().all()

    # Two distinct sequences are too few for automatic detection.
    duplicated_strings = strings[:2] * 50
    assert detect_residue_counts(duplicated_strings).isnull().all()
    assert (detect_residue_counts(duplicated_strings, composition="fixed") == 1).all()

    outlier = "W" * 20
    with pytest.warns(UserWarning, match="composition of sequence 1 differs"):
        assert detect_residue_counts([outlier, *strings]).isnull().all()
    with pytest.raises(InputError, match="composition of sequence 301 differs"):
        detect_residue_counts([*strings, outlier], composition="fixed")
    with pytest.raises(InputError, match=r"composition.*fixed.*1 and 3"):
        detect_residue_counts([*strings[:2], outlier], composition="fixed")


@pytest.mark.parametrize(
    ("sequences", "options", "message_pattern"),
    [
        (["ACDEFGHI", "ACD-FGHI"], {}, "Sequence 2 has '-' at position 4: a gap"),
        (["ACDEFGHX"], {}, "'X' at position 8: not one of"),
        (["ACDEFGHI", "ACDEFGH"], {}, "Sequence 2 has 7 residues"),
        (["ACGTACGT"], {}, "DNA"),
        ("family.fasta", {}, r"sequences .* single str.*tevol\.infer"),
        ([], {}, r"shape \(0,\)"),
        ([[0] * 8, [0] * 9], {}, "differ in length"),
        ([[0] * 7 + [20]], {}, r"sequences\[0, 7\] is 20"),
        ([[0] * 7 + [-1]], {}, r"sequences\[0, 7\] is -1"),
        ([[0] * 7 + [0.5]], {}, r"sequences\[0, 7\] is 0.5"),
        ([[0] * 9, [0] * 8 + [255]], {}, r"sequences\[1, 8\] is 255"),
        (np.full((3, 8), 255), {}, "all padding"),
        (np.zeros((30, 9), int), {"length": 8}, "have 9 residues, but the conformation has 8.$"),
        (np.zeros((8, 30), int), {"length": 8}, "transpose it"),
        (np.zeros((8, 3000), int), {}, "8 chains of 3,000 residues.*transpose it"),
        (
            xr.DataArray(np.zeros((2, 9, 8)), dims=["replica", "sequence", "site"]),
            {},
            "one replica",
        ),
        (["ACDEFGHI"], {"N_seq": 2}, "N_seq is 2.* only 1"),
        (["ACDEFGHI"], {"composition": "uniform"}, "auto, free or fixed.*'uniform'"),
    ],
)
def test_from_sequences_rejects_invalid_input(sequences, options, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        tevol.from_sequences(sequences, 0, T_evol=30, **options)


def test_from_sequences_warns_of_a_possibly_transposed_array(cell):
    with pytest.warns(UserWarning, match="20 chains of 30 residues"):
        tevol.from_sequences(cell.sequences.values[:30].T, 0, T_evol=30)


@pytest.mark.very_slow
def test_opening_several_stores_equals_one_sweep_of_all_cells(get_store, fold_files):
    # Each case has the axes of one sweep, and those of the subgrids that partition it.
    cases = [
        ({"length": [12, 16]}, [{"length": 12}, {"length": 16}]),
        ({"length": 12}, [{"length": 12, "T_evol": 40}, {"length": 12, "T_evol": 60}]),
        (
            {"conformation": fold_files},
            [{"conformation": fold_files[:1]}, {"conformation": fold_files[1:]}],
        ),
    ]
    for full_grid, subgrids in cases:
        expected = tevol.open(get_store(**full_grid))
        combined = tevol.open([get_store(**subgrid) for subgrid in subgrids])
        assert combined.sequences.chunks
        assert_equal_values_and_dtypes(combined, expected)
        assert get_spec_dict(combined) == get_spec_dict(expected)
        assert json.loads(combined.fingerprints).keys() == json.loads(expected.fingerprints).keys()


@pytest.mark.slow
@pytest.mark.parametrize("combine_method", ["concat", "merge", "by_coords"])
def test_restore_store_schema_restores_dtypes_and_dims_of_sweeps_combined_by_xarray(
    get_store, combine_method
):
    combined = COMBINE_FUNCTIONS[combine_method]([get_store(length=12), get_store(length=16)])
    assert combined.sequences.dtype.kind == "f"  # the outer join pads with NaN
    expected = tevol.open(get_store(length=[12, 16]))
    assert_equal_values_and_dtypes(restore_store_schema(combined), expected)
    assert_equal_values_and_dtypes(
        restore_store_schema(combined.sel(length=12)), expected.sel(length=12)
    )


@pytest.mark.very_slow
@pytest.mark.parametrize("combine_method", ["open", "concat"])
def test_analyses_of_combined_sweeps_match_the_separate_sweeps(get_store, combine_method):
    store_by_length = {length: get_store(length=length) for length in (12, 16)}
    indexers = {"T_evol": [40], "conformation": [1], "N_seq": [200]}
    combine_stores = COMBINE_FUNCTIONS[combine_method]
    combined = restore_store_schema(combine_stores(store_by_length.values())).sel(indexers)
    estimator_names = ["loops", "pseudolikelihood"]
    analysis_functions = [
        lambda dataset: tevol.invert(dataset, estimator_names).epsilon,
        lambda dataset: tevol.correlations(dataset).correlation_length,
        lambda dataset: tevol.thread(dataset).P_nat,
        lambda dataset: tevol.folding(dataset).folders_stderr,
        lambda dataset: tevol.refolding(dataset, estimator="loops", sequences=50).refolded,
    ]
    for run_analysis in analysis_functions:
        combined_result = run_analysis(combined).compute()
        assert combined_result.notnull().any()
        for length, store in store_by_length.items():
            separate_result = run_analysis(tevol.open(store).sel(indexers))
            xr.testing.assert_allclose(combined_result.sel(length=[length]), separate_result)

    single_sweep = tevol.open(get_store(length=[12, 16])).sel(indexers)
    xr.testing.assert_allclose(
        tevol.invert(tevol.pool(combined, "length"), estimator_names),
        tevol.invert(tevol.pool(single_sweep, "length"), estimator_names),
    )


@pytest.mark.very_slow
def test_report_on_combined_sweeps_matches_report_on_one_sweep(get_store, tmp_path):
    def render_table_entries(dataset):
        """Write a report on part of `dataset`, and return its <td> elements."""
        subset = dataset.sel(T_evol=[40], conformation=[0], N_seq=[200])
        tevol.write_report(subset, tmp_path / "page.html", "loops")
        return re.findall("<td.*?</td>", (tmp_path / "page.html").read_text())

    combined = tevol.open([get_store(length=12), get_store(length=16)])
    table_entries = render_table_entries(combined)
    assert "<td>12, 16</td>" in table_entries
    assert table_entries == render_table_entries(tevol.open(get_store(length=[12, 16])))


def test_combining_stores_reads_no_sequence_chunks(get_store, tmp_path):
    stores = [
        shutil.copytree(get_store(length=length), tmp_path / str(length)) for length in (12, 16)
    ]
    for chunk_file in tmp_path.glob("*/sequences/c*"):
        chunk_file.unlink()
    for combine_method in ("open", "concat"):
        combined = restore_store_schema(COMBINE_FUNCTIONS[combine_method](stores))
        with pytest.raises(InputError, match="missing"):
            combined.sequences.compute(scheduler="threads")


def test_restore_store_schema_returns_uncombined_datasets_unchanged(get_store, cell):
    sweep = tevol.open(get_store(length=[12, 16]))
    masked_or_averaged_datasets = [
        sweep.where(sweep.length == 12),
        sweep.where(sweep.site < 5),
        sweep.drop_vars("conformation_name").mean("conformation"),
    ]
    for dataset in (sweep, cell, tevol.pool(sweep, "length"), *masked_or_averaged_datasets):
        assert restore_store_schema(dataset) is dataset


@pytest.mark.slow
def test_open_rejects_but_concat_preserves_different_matrices_with_one_name(get_store, tmp_path):
    stores = []
    for length, matrix_name in ((12, "MJ"), (16, "MJ2")):
        resolve_matrix(matrix_name).to_pandas().to_csv(tmp_path / "mine.csv")
        stores.append(get_store(length=length, matrix=str(tmp_path / "mine.csv")))
    with pytest.raises(InputError, match=r"mine\.csv has different content"):
        tevol.open(stores)

    combined = restore_store_schema(COMBINE_FUNCTIONS["concat"](stores))
    assert "length" in combined.epsilon_true.dims
    xr.testing.assert_allclose(tevol.thread(combined).energy.drop_vars("planar"), combined.energy)


@pytest.mark.very_slow
def test_open_rejects_incompatible_stores_and_names_the_cause(get_store, fold_files):
    base_store = get_store(length=12)
    store_by_message_pattern = {
        "contain the same cells": base_store,
        "both stores have length 12, and those cells would count twice": get_store(length=[12, 16]),
        "differ in T_evol and length": get_store(length=16, T_evol=40),
        "standardize is True in one and False": get_store({"standardize": False}, length=16),
        "seed is 3 in one and 4": get_store({"seed": 4}, length=16),
        r"N_seq is \[50, 200\] in one and \[50\]": get_store(length=16, N_seq=50),
        "is a number in one and a file": get_store(conformation=fold_files[:1]),
    }
    for message_pattern, incompatible_store in store_by_message_pattern.items():
        with pytest.raises(InputError, match=f"^Cannot combine .* and .*: .*{message_pattern}"):
            tevol.open([base_store, incompatible_store])
    with pytest.raises(InputError, match="each store numbers its conformation files from 0"):
        tevol.open([get_store(conformation=[fold_file]) for fold_file in fold_files[1:]])
    with pytest.raises(InputError, match="list of stores is empty"):
        tevol.open(Path(base_store).glob("*.zarr"))


def test_from_sequences_reports_a_storage_error_of_lazy_sequences():
    def raise_damaged_store_error(block):
        raise tevol.DamagedStoreError("chunk 0 is damaged")

    lazy_codes = dask.array.zeros((4, 8), dtype=np.uint8).map_blocks(
        raise_damaged_store_error, meta=np.empty((0, 0), np.uint8)
    )
    with pytest.raises(tevol.DamagedStoreError, match="chunk 0"):
        tevol.from_sequences(
            xr.DataArray(lazy_codes, dims=("sequence", "site")), 0, length=8, T_evol=50
        )
