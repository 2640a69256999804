"""Test `reuse`, which copies matching cells from existing stores instead of sampling them."""

import math
import pickle
import shutil

import numpy as np
import pytest
import xarray as xr
from helpers.support import CASES_DIRECTORY, write_spec

import tevol
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.exact import ExactSampler
from tevol.storage.integrity import VerifyingStore, parse_chunk_index
from tevol.storage.location import Location
from tevol.sweep import tasks
from tevol.sweep.grid import Grid
from tevol.sweep.reuse import ReusableCells

SOURCE_GRID = {
    "matrix": ["MJ2", "gaussian:1"],
    "T_evol": [50, 80],
    "length": [20, 27],
    "N_seq": 25_000,
    "composition": ["free", "uniform"],
}


@pytest.fixture(scope="module")
def source_store(client, tmp_path_factory):
    """Return the finished store of `SOURCE_GRID`, for other runs to reuse."""
    store = tmp_path_factory.mktemp("source") / "source.zarr"
    tevol.run(tevol.Spec(grid=SOURCE_GRID), store, client=client)
    return store


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("grid_overrides", "reused_cell_count"),
    [
        (
            {
                "T_evol": [80, 60],
                "replica": [1, 0],
                "matrix": ["gaussian:1", "MJ"],
                "length": [27, 21],
            },
            2,
        ),
        (
            {
                "T_evol": 80,
                "composition": ["natural", "uniform"],
                "conformation": [1, 0],
                "N_seq": [7, 25_000],
            },
            6,  # at length 20, "natural" and "uniform" both have every amino acid once
        ),
        ({"T_evol": 80, "length": 27, "N_seq": [100, 15_000]}, 4),
        ({"T_evol": 80, "length": 27, "matrix": "MJ2", "composition": "free", "N_seq": 500_000}, 1),
    ],
)
def test_run_with_reuse_equals_run_without_reuse(
    source_store, client, tmp_path, capsys, grid_overrides, reused_cell_count
):
    spec = tevol.Spec(grid=SOURCE_GRID | grid_overrides)
    actual = tevol.run(spec, tmp_path / "actual.zarr", client=client, reuse=source_store)
    assert f"Cells with work to reuse: {reused_cell_count}." in capsys.readouterr().err
    expected = tevol.run(spec, tmp_path / "expected.zarr", client=client)
    xr.testing.assert_identical(actual, expected)


@pytest.mark.parametrize(
    ("N_seq", "expected_block_indices"), [(25_000, []), (4 * BLOCK_SIZE, [2, 3])]
)
def test_reuse_samples_only_missing_or_incomplete_blocks(
    source_store, monkeypatch, N_seq, expected_block_indices
):
    grid = Grid(tevol.Spec(grid=SOURCE_GRID))
    cell_index = (1, 0, 0, 1, 0, 0)
    stream_names = []
    draw_sequences = ExactSampler._draw_sequences

    def record_name_and_draw_sequences(sampler, cell, tables, stream_name, sequence_count):
        stream_names.append(stream_name)
        return draw_sequences(sampler, cell, tables, stream_name, sequence_count)

    monkeypatch.setattr(ExactSampler, "_draw_sequences", record_name_and_draw_sequences)
    tile = tuple(slice(i, i + 1) for i in cell_index)
    stored_cells = ReusableCells([Location.from_path(source_store)], grid).find_in_tile(tile)
    tasks._sample_or_reuse_cell(grid.create_cell(cell_index), stored_cells[cell_index], (N_seq,))
    assert stream_names == [f"block {index * BLOCK_SIZE}" for index in expected_block_indices]


@pytest.mark.very_slow
def test_run_reuses_several_stores_and_reports_remaining_work(client, cli, tmp_path, capsys):
    grid = {"matrix": "MJ2", "length": 12, "N_seq": 50}
    for T_evol in (50, 60):
        tevol.run(tevol.Spec(grid=grid | {"T_evol": T_evol}), f"{T_evol}.zarr", client=client)
    spec_file = write_spec("spec.toml", T_evol=[50, 60, 70], **grid)
    expected = tevol.run(spec_file, "expected.zarr", client=client)

    api_dataset = tevol.run(
        spec_file, "python.zarr", client=client, reuse=["50.zarr", tmp_path / "60.zarr"]
    )
    api_stderr = capsys.readouterr().err
    options = ["--reuse", "50.zarr", "--reuse", "60.zarr", "--scheduler", client.scheduler.address]
    command_stderr = cli("run", spec_file, "command.zarr", *options).err

    for stderr in (api_stderr, command_stderr):
        assert "Cells with work to reuse: 2. Sequences left to sample: 50." in stderr
        assert "Cells to sample: 1 of 3." in stderr
    xr.testing.assert_identical(api_dataset, expected)
    xr.testing.assert_identical(tevol.open("command.zarr"), expected)


@pytest.mark.very_slow
def test_reuse_chooses_the_store_that_saves_most_work(source_store, client, tmp_path):
    cell_axes = {"matrix": "MJ2", "T_evol": 80, "length": 27, "composition": "free"}
    tevol.run(tevol.Spec(grid=cell_axes | {"N_seq": 10}), tmp_path / "small.zarr", client=client)
    small_location = Location.from_path(tmp_path / "small.zarr")
    large_location = Location.from_path(source_store)
    for N_seq, expected_location, expected_reused_count in (
        (10, small_location, 10),
        (20, large_location, 20),
        (40_000, large_location, 2 * BLOCK_SIZE),
    ):
        for locations in ([small_location, large_location], [large_location, small_location]):
            grid = Grid(tevol.Spec(grid=cell_axes | {"N_seq": N_seq}))
            reusable_cells = ReusableCells(locations, grid)
            [stored_cell] = reusable_cells.find_in_tile((slice(0, 1),) * 6).values()
            assert stored_cell.sequence_count == tevol.open(expected_location).sizes["sequence"]
            assert reusable_cells.reused_sequence_counts.item() == expected_reused_count


@pytest.mark.slow
def test_reuse_resamples_a_cell_with_another_seed_a_missing_chunk_or_an_edited_matrix(
    client, tmp_path, capsys
):
    matrix_file = tmp_path / "mine.csv"
    original_store = tmp_path / "original"

    def run_sweep(store, seed=0, **run_options):
        """Run a one-cell sweep into `store`, and return its sequences and its stderr."""
        grid = {"matrix": matrix_file, "T_evol": 80, "length": 12, "N_seq": 50}
        dataset = tevol.run(tevol.Spec(seed=seed, grid=grid), store, client=client, **run_options)
        return dataset.sequences.compute(), capsys.readouterr().err

    shutil.copy(CASES_DIRECTORY / "warm.csv", matrix_file)
    original_sequences, _ = run_sweep(original_store)
    _, other_seed_stderr = run_sweep(tmp_path / "seed", seed=1, reuse=original_store)
    assert "reuse: 0." in other_seed_stderr

    next(original_store.glob("sequences/c.*")).unlink()
    resampled_sequences, _ = run_sweep(tmp_path / "damaged", reuse=original_store)
    assert resampled_sequences.equals(original_sequences)

    shutil.copy(CASES_DIRECTORY / "frustrated.csv", matrix_file)
    _, edited_matrix_stderr = run_sweep(tmp_path / "edited", reuse=original_store)
    assert "reuse: 0." in edited_matrix_stderr


@pytest.mark.slow
@pytest.mark.parametrize("damage", [None, "missing", "damaged", "foreign"])
def test_reuse_reads_each_chunk_once_and_rejects_the_cells_of_an_invalid_chunk(
    small_store, small_spec, tmp_path, monkeypatch, damage
):
    source = tevol.open(small_store)
    expected_sequences = source.sequences.to_numpy()
    cell_chunk_shape = source.sequences.encoding["chunks"][:-2]
    assert math.prod(cell_chunk_shape) > 1
    store = shutil.copytree(small_store, tmp_path / "source.zarr")
    chunk_paths = sorted(store.glob("sequences/c.*"))
    grid = Grid(small_spec)
    tile = tuple(slice(0, size) for size in grid.shape)
    reusable_cells = ReusableCells([Location.from_path(store)], grid)
    stored_cells = pickle.loads(pickle.dumps(reusable_cells.find_in_tile(tile)))

    # The third chunk has several cells, and is read after a valid chunk.
    invalid_path = chunk_paths[2]
    if damage == "missing":  # as after `verify --repair`, which also removes `done`
        invalid_path.unlink()
        (store / "done" / invalid_path.name.removesuffix(".0.0")).unlink()
    elif damage:
        content = invalid_path.read_bytes()[1:] if damage == "damaged" else None
        invalid_path.write_bytes(content or chunk_paths[0].read_bytes())
    read_keys = []
    read_key = VerifyingStore.get

    def record_and_read_key(verifying_store, key, *args, **kwargs):
        read_keys.append(key)
        return read_key(verifying_store, key, *args, **kwargs)

    monkeypatch.setattr(VerifyingStore, "get", record_and_read_key)
    for index, stored_cell in stored_cells.items():
        cell = grid.create_cell(index)
        sequences = stored_cell.read_sequences(cell, range(1000))
        chunk_index = tuple(np.floor_divide(index, cell_chunk_shape))
        if damage and chunk_index == parse_chunk_index(invalid_path.name)[:-2]:
            assert sequences is None
        else:
            np.testing.assert_array_equal(
                sequences, expected_sequences[index][:, : cell.graph.length]
            )
    if not damage:
        assert sorted(read_keys) == [f"sequences/{path.name}" for path in chunk_paths]
