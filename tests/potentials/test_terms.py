"""Tests of energy terms: features and energies against direct calculation, and their files."""

import itertools
from dataclasses import replace
from importlib import resources

import numpy as np
import pytest
import xarray as xr
from helpers.peptides import (
    build_ca_trace,
    build_helix,
    build_random_peptide,
    read_structure_file,
    write_pdb_or_skip,
)
from helpers.planted_terms import create_coordinate_array, create_pair_table
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy.spatial.transform import Rotation

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.potentials.energy import EnergyFunction
from tevol.potentials.terms.forms import GridForm, KnotAxis, compute_form_features
from tevol.potentials.terms.geometry import Geometry, GeometryItems
from tevol.potentials.terms.term import TermGradient
from tevol.potentials.terms.view import ProteinView
from tevol.structures.contacts import build_CB_coordinates
from tevol.structures.residue_classes import compute_dihedral

NATIVE_ATOMS = build_random_peptide(3, 60)
UNKNOWN_RESIDUE_CODE = 20
ORIENTED_RESOURCE = resources.files(tevol).joinpath("potentials/builtin/oriented.nc")


@pytest.fixture(scope="module")
def protein(tmp_path_factory):
    path = write_pdb_or_skip(tmp_path_factory.mktemp("terms") / "p.pdb", NATIVE_ATOMS)
    return read_structure_file(path).protein


@pytest.fixture(scope="module")
def oriented_potential():
    return tevol.load_potential("oriented")


def compute_energy(potential, protein):
    return EnergyFunction(potential, ProteinView(protein)).native_energy


def compute_spherical_coordinates(protein, site, point):
    """Return the distance (Å), polar angle and azimuth (degrees) of `point` from the CB of `site`.

    This uses a bond angle and a dihedral, independently of tevol's projection on the frame's axes.
    """
    N = protein.get_coordinates("N")[site]
    CA = protein.get_coordinates("CA")[site]
    CB = build_CB_coordinates(protein)[site]
    distance = np.linalg.norm(point - CB)
    cosine = (CB - CA) @ (point - CB) / np.linalg.norm(CB - CA) / distance
    return [distance, np.degrees(np.arccos(cosine)), float(compute_dihedral(N, CA, CB, point))]


@pytest.mark.very_slow
def test_pair_and_atom_coordinates_match_direct_calculation(protein):
    segment = protein.select_residues(np.arange(45))
    geometry = Geometry(ProteinView(segment))
    CB = build_CB_coordinates(segment)
    expected_pairs = []
    expected_atoms = []
    for i, j in itertools.permutations(range(len(segment)), 2):
        CB_distance, *CB_angles = compute_spherical_coordinates(segment, i, CB[j])
        if CB_distance < 12:
            _, *partner_angles = compute_spherical_coordinates(segment, j, CB[i])
            expected_pairs.append([i, j, j - i, CB_distance, *CB_angles, *partner_angles])
        if abs(i - j) < 5:
            continue
        for atom_index, atom_name in enumerate(["N", "CA", "C"]):
            atom_xyz = segment.get_coordinates(atom_name)[j]
            atom_distance, *atom_angles = compute_spherical_coordinates(segment, i, atom_xyz)
            if atom_distance < 7:
                expected_atoms.append([i, j, j - i, atom_index, atom_distance, *atom_angles])
    assert len(expected_atoms) >= 10
    for items, expected in ((geometry.pairs, expected_pairs), (geometry.atoms, expected_atoms)):
        rows = np.column_stack([items.site_pairs, items.coordinates.T])
        rows = rows[rows[:, 3] != 3]  # atom index 3 is O, which is built and is checked below
        np.testing.assert_allclose(sorted(rows.tolist()), expected, atol=1e-6)
    built_O = ProteinView(segment).frames.atoms[:-1, 3]
    np.testing.assert_allclose(built_O, segment.get_coordinates("O")[:-1], atol=0.05)


@given(st.integers(0, 1000), st.integers(1, 4))
def test_interpolation_is_exact_for_linear_table(seed, axis_count):
    rng = np.random.default_rng(seed)
    axes = [
        KnotAxis(name, 3, 12, rng.integers(2, 7)) for name in ("distance", "polar", "partner_polar")
    ]
    axes.append(KnotAxis("azimuth", -180, 180, 6))
    coordinate_indices = [1, 2, 4, 3]  # of `axes`, in COORDINATE_NAMES["pairs"]
    form = GridForm("pairs", 0, tuple(axes[:axis_count]))
    coordinates = rng.uniform(0, 12, (6, 50))  # values below the first knot are clamped to it
    coordinates[3] = rng.uniform(-180, 120, 50)
    coordinates[1:3, :5] = 3, 3, 3, 7.5, 7.5  # ties between two axes
    _, cell_indices, weights = form.interpolate_features(
        GeometryItems(np.zeros((50, 2), np.int32), coordinates)
    )
    assert (weights >= 0).all()
    linear_tables = np.meshgrid(*(axis.knots for axis in form.axes), indexing="ij")
    for index, axis, table in zip(coordinate_indices, form.axes, linear_tables, strict=False):
        interpolated = (table.ravel()[cell_indices] * weights).sum(axis=0)
        expected = np.maximum(coordinates[index], axis.start)
        np.testing.assert_allclose(interpolated, expected, atol=1e-9)


def test_azimuth_interpolation_is_periodic():
    coordinates = np.full((6, 3), 5.0)
    coordinates[3] = 150, 180, -180
    form = GridForm("pairs", 0, (KnotAxis("azimuth", -180, 180, 4),))
    _, cell_indices, weights = form.interpolate_features(
        GeometryItems(np.zeros((3, 2), np.int32), coordinates)
    )
    table = np.array([9, 0, 0, 3])  # at -180°, -90°, 0° and 90°
    np.testing.assert_allclose((table[cell_indices] * weights).sum(axis=0), [7, 9, 9])


def test_distance_and_separation_terms_match_direct_sum(protein):
    rng = np.random.default_rng(0)
    knots = np.linspace(4, 10, 5)
    amino_acid_coords = {"letter": list(AMINO_ACIDS), "partner": list(AMINO_ACIDS)}
    asymmetric_values = rng.normal(size=(5, 20, 20))
    distance_table = xr.DataArray(
        asymmetric_values + asymmetric_values.swapaxes(1, 2),
        {"distance": knots} | amino_acid_coords,
    )
    separation_table = xr.DataArray(
        rng.normal(size=(4, 20, 20)), {"separation": [1, 2, 3, 4]} | amino_acid_coords
    )
    CB = build_CB_coordinates(protein)
    expected_energy = 0
    for (i, code_i), (j, code_j) in itertools.combinations(enumerate(protein.letters), 2):
        distance = np.linalg.norm(CB[i] - CB[j])
        if j - i >= 5 and distance < 10:
            expected_energy += np.interp(distance, knots, distance_table.values[:, code_i, code_j])
        elif j - i < 5 and distance < 12:
            expected_energy += 0.25 * separation_table.values[j - i - 1, code_i, code_j]
    weighted_table = create_pair_table(separation_table, "near").assign_attrs(weight=0.25)
    # The order of the dimensions and of their labels must not affect the energy.
    reordered_table = weighted_table.transpose("partner", ...).isel(letter=slice(None, None, -1))
    potential = tevol.load_potential(
        {"far": create_pair_table(distance_table, "far"), "near": reordered_table}
    )
    assert compute_energy(potential, protein) == pytest.approx(expected_energy)


@given(st.integers(0, 1000))
def test_energy_is_invariant_to_rigid_motion(oriented_potential, protein, seed):
    rng = np.random.default_rng(seed)
    backbone = protein.backbone @ Rotation.random(rng=rng).as_matrix() + rng.normal(0, 100, 3)
    moved_energy = compute_energy(oriented_potential, replace(protein, backbone=backbone))
    assert moved_energy == pytest.approx(compute_energy(oriented_potential, protein), abs=1e-8)


def test_mirror_image_has_higher_oriented_energy_than_native(oriented_potential, protein):
    mirror_energy = compute_energy(oriented_potential, replace(protein, backbone=-protein.backbone))
    assert mirror_energy > compute_energy(oriented_potential, protein)


def test_energy_is_invariant_to_chain_order_numbering_and_side_chains(tmp_path):
    # The chain break is shorter than the largest sequence separation of a "near" pair.
    chain_a = [atom for atom in NATIVE_ATOMS if atom.number != 20]
    chain_b = build_helix(chain="B", shift=(4, 7, 0))
    consecutive_chain_a = [
        atom._replace(number=atom.number - 1) if atom.number > 20 else atom for atom in chain_a
    ]
    variants = [
        chain_a + chain_b,
        chain_b + chain_a,
        [atom._replace(number=3 * atom.number - 50) for atom in chain_a + chain_b],
        consecutive_chain_a + chain_b,
        [atom for atom in chain_a + chain_b if atom.name in ("N", "CA", "C")],
    ]
    paths = [
        write_pdb_or_skip(tmp_path / f"{index}.pdb", atoms) for index, atoms in enumerate(variants)
    ]
    with pytest.warns(tevol.StructureRemark):
        energies = tevol.score(paths, "oriented").energy
    np.testing.assert_allclose(energies, energies[0], atol=1e-9)


def test_energy_is_continuous_at_distance_cutoff(oriented_potential, tmp_path):
    atoms = build_helix() + build_helix(chain="B", shift=(0, 0, 11))
    dimer = read_structure_file(write_pdb_or_skip(tmp_path / "p.pdb", atoms)).protein
    is_chain_b = (dimer.chain == "B")[:, None, None]

    def create_energy_function(z_shift):
        """Return the energy function of the dimer with chain B translated by `z_shift` Å."""
        backbone = dimer.backbone + is_chain_b * np.array([0, 0, z_shift])
        return EnergyFunction(oriented_potential, ProteinView(replace(dimer, backbone=backbone)))

    def count_pairs(z_shift):
        return create_energy_function(z_shift).contact_count

    for initial_shift in (0.0, 1.0, 2.0):
        # Bisect for a shift at which a residue pair crosses the cutoff.
        lower_shift, upper_shift = initial_shift, initial_shift + 1
        while upper_shift - lower_shift > 1e-9:
            middle_shift = (lower_shift + upper_shift) / 2
            if count_pairs(middle_shift) == count_pairs(lower_shift):
                lower_shift = middle_shift
            else:
                upper_shift = middle_shift
        assert count_pairs(lower_shift) != count_pairs(upper_shift)
        assert create_energy_function(lower_shift).native_energy == pytest.approx(
            create_energy_function(upper_shift).native_energy, abs=1e-6
        )
    assert not oriented_potential.tables["atoms"].isel(distance=-1).any()


def test_term_gradient_is_adjoint_of_site_energies(oriented_potential, protein):
    rng = np.random.default_rng(0)
    residue_codes = protein.letters.copy()
    residue_codes[7] = UNKNOWN_RESIDUE_CODE
    for term in oriented_potential.terms.values():
        if term.form.amino_acid_dim_count == 0:
            continue
        [features] = compute_form_features([term.form], Geometry(ProteinView(protein)))
        site_gradients = rng.normal(size=(60, 20))
        gradient = TermGradient(term.form)
        gradient.add_site_gradients(features, residue_codes, site_gradients)
        expected = (term.compute_site_energies(features, residue_codes) * site_gradients).sum()
        assert (gradient.values * term.values).sum() == pytest.approx(expected)


def test_threading_energy_matches_extracted_segment(oriented_potential, protein):
    residue_codes = protein.letters[:25]
    segment = replace(protein.select_residues(np.arange(11, 36)), letters=residue_codes)
    threaded_view = ProteinView(protein).thread_sequence(residue_codes, 11)
    threaded_energy = EnergyFunction(oriented_potential, threaded_view).native_energy
    assert threaded_energy == pytest.approx(compute_energy(oriented_potential, segment))


def test_batch_energies_match_individual_energies(oriented_potential, protein):
    residue_codes = protein.letters.copy()
    residue_codes[7] = UNKNOWN_RESIDUE_CODE
    sequences = np.column_stack([residue_codes, residue_codes, residue_codes])
    sequences[8:, 1:] = np.random.default_rng(0).permuted(sequences[8:, 1:], axis=0)
    view = ProteinView(replace(protein, letters=residue_codes))
    batch_energies = EnergyFunction(oriented_potential, view).compute_energies(sequences)
    expected_energies = [
        compute_energy(oriented_potential, replace(protein, letters=sequence.copy()))
        for sequence in sequences.T
    ]
    np.testing.assert_allclose(batch_energies, expected_energies)


def test_combined_potential_is_sum_of_components_and_has_no_matrix(
    oriented_potential, protein, tmp_path
):
    components = [oriented_potential, tevol.load_potential("fold")]
    combined_potential = tevol.load_potential(components[0].tables | components[1].tables)
    combined_potential.to_netcdf(tmp_path / "combined.nc")
    expected_energy = sum(compute_energy(component, protein) for component in components)
    for potential in (combined_potential, tevol.load_potential(tmp_path / "combined.nc")):
        assert compute_energy(potential, protein) == pytest.approx(expected_energy, rel=1e-12)
    for matrix_operation in (
        lambda: combined_potential.epsilon,
        lambda: combined_potential.to_csv(tmp_path / "b.csv"),
        lambda: tevol.cluster(combined_potential),
    ):
        with pytest.raises(tevol.InputError, match="not one matrix"):
            matrix_operation()


@pytest.mark.parametrize("potential_name", ["CA60", "design", "MJ96"])
def test_contact_potential_round_trips_through_netcdf(potential_name, protein, tmp_path):
    potential = tevol.load_potential(potential_name)
    potential.to_netcdf(tmp_path / "p.nc")
    reloaded_potential = tevol.load_potential(tmp_path / "p.nc")
    assert compute_energy(reloaded_potential, protein) == compute_energy(potential, protein)


def test_modifying_tables_does_not_change_built_in_potential(oriented_potential, protein):
    original_energy = compute_energy(oriented_potential, protein)
    oriented_potential.tables["orientation"][:] = 0
    assert compute_energy(tevol.load_potential("oriented"), protein) == original_energy


def test_oriented_potential_file_is_under_5_MB():
    assert len(ORIENTED_RESOURCE.read_bytes()) < 5e6


def add_dimension(table, dim, knots):
    """Return `table` as a "far" pair term with the extra dimension `dim`."""
    return create_pair_table(table * create_coordinate_array(dim, knots), "far")


@pytest.mark.parametrize(
    ("corrupt_table", "message_pattern"),
    [
        (lambda table: table.drop_attrs(), r'attrs\["over"\] .*got None'),
        (lambda table: table.rename(distance="distanse"), "Did you mean distance"),
        (lambda table: table.isel(distance=[0, 1, 3]), "distance must increase in equal steps"),
        (lambda table: table.assign_coords(distance=table.distance + 2), "not exceed 12.*got 14"),
        (lambda table: table.isel(letter=slice(19)), "letter must have each"),
        (lambda table: table.where(table.distance > 4), "values must all be finite numbers"),
        (lambda table: table.assign_attrs(weight="much"), "weight.*finite number, got 'much'"),
        (lambda table: table.where(table.letter != "A", 1), "symmetric"),
        (lambda table: table.drop_vars("distance"), "distance has no coordinates"),
        (lambda table: table.isel(letter=0, drop=True), "dimensions must be"),
        (lambda table: add_dimension(table, "azimuth", [0, 90, 180, 270]), "azimuth.*from -180"),
        (lambda table: add_dimension(table, "separation", [1, 2, 3, 4]), "separation.*near"),
        (lambda table: table.to_numpy(), "DataArray"),
        (lambda table: table.assign_attrs(weigth=0), "Did you mean weight"),
        (lambda table: add_dimension(table, "polar", [0, 3.14]), "polar.*0 to 180"),
    ],
)
def test_load_potential_rejects_invalid_table(oriented_potential, corrupt_table, message_pattern):
    with pytest.raises(tevol.InputError, match=f"term custom: .*{message_pattern}"):
        tevol.load_potential({"custom": corrupt_table(oriented_potential.tables["distance"])})


def test_score_command_rejects_invalid_netcdf_file_and_contact_rule_for_terms(cli, tmp_path):
    write_pdb_or_skip(tmp_path / "p.pdb", NATIVE_ATOMS)
    valid_bytes = ORIENTED_RESOURCE.read_bytes()
    (tmp_path / "truncated.nc").write_bytes(valid_bytes[: len(valid_bytes) // 2])
    corrupted_bytes = valid_bytes[:900_000] + bytes(100) + valid_bytes[900_100:]
    (tmp_path / "corrupted.nc").write_bytes(corrupted_bytes)
    xr.Dataset().to_netcdf(tmp_path / "unrelated.nc")
    xr.Dataset(attrs={"tevol potential": 3}).to_netcdf(tmp_path / "newer_format.nc")
    for file_name, message_fragment in (
        ("truncated.nc", "cannot read"),
        ("corrupted.nc", "cannot read"),
        ("unrelated.nc", "not a potential"),
        ("newer_format.nc", "upgrade"),
    ):
        result = cli("score", "p.pdb", "-p", file_name)
        assert result.status == 2, result.err
        assert message_fragment in result.err
    assert "takes no contact rule" in cli("score", "p.pdb", "-p", "oriented", "--cutoff", 7).err


@pytest.mark.parametrize("command", ["score", "mutate"])
def test_CA_trace_is_rejected_only_if_potential_needs_frames(cli, protein, tmp_path, command):
    CA_atoms = build_ca_trace(protein.letters, protein.get_coordinates("CA"))
    write_pdb_or_skip(tmp_path / "ca.pdb", CA_atoms)
    result = cli(command, "ca.pdb", "-p", "oriented")
    assert result.status == 2
    assert "no complete backbone, so the frames" in result.err
    assert cli(command, "ca.pdb", "-p", "CA20").status == 0


def test_rank_treats_residue_without_frame_as_missing(tmp_path):
    displacements = np.random.default_rng(0).normal(0, 0.02, (len(NATIVE_ATOMS), 3))
    model_atoms = [
        atom._replace(xyz=atom.xyz + displacement)
        for atom, displacement in zip(NATIVE_ATOMS, displacements, strict=True)
    ]
    incomplete_numbers = range(20, 28)
    write_pdb_or_skip(tmp_path / "native.pdb", NATIVE_ATOMS)
    write_pdb_or_skip(
        tmp_path / "deletion.pdb",
        [atom for atom in model_atoms if atom.number not in incomplete_numbers],
    )
    write_pdb_or_skip(
        tmp_path / "no_N.pdb",
        [atom for atom in model_atoms if atom.number not in incomplete_numbers or atom.name != "N"],
    )
    with pytest.warns(UserWarning, match="missing residues of their native"):
        rows = tevol.rank(tmp_path, ["CA20", "oriented"]).models
    assert rows.potential.unique().tolist() == ["CA20", "oriented", "contact count"]
    deletion_row, no_N_row = rows.query("potential == 'oriented'").itertuples()
    assert no_N_row.gap == deletion_row.gap
    assert no_N_row.coverage == deletion_row.coverage
    assert rows.query("potential == 'CA20'").coverage.tolist() == [52 / 60, 1]


def test_plot_term_draws_table_values_and_validates_selection(oriented_potential):
    line_ax = tevol.plot.term(oriented_potential, "distance", letter="K", partner=["E", "R"])
    expected_line = oriented_potential.tables["distance"].sel(letter="K", partner="R")
    np.testing.assert_array_equal(line_ax.lines[-1].get_ydata(), expected_line)

    heat_map_ax = tevol.plot.term("oriented", "direction", letter="L", partner="V", distance=6.2)
    expected_map = oriented_potential.tables["direction"].sel(letter="L", partner="V", distance=6)
    np.testing.assert_array_equal(heat_map_ax.collections[0].get_array(), expected_map)
    assert "distance 6 Å" in heat_map_ax.get_title()

    averaged_ax = tevol.plot.term(oriented_potential, "orientation", letter="G", distance=4)
    assert "mean over" in averaged_ax.get_title()

    for selection, message_pattern in (
        ({}, "one or two dimensions"),
        ({"distance": 40}, "distance=40.*3 to 12"),
        ({"phi": 0}, "no dimension phi"),
    ):
        with pytest.raises(tevol.InputError, match=message_pattern):
            tevol.plot.term(oriented_potential, "direction", **selection)
    pyplot.close("all")
