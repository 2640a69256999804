"""Tests of deriving a potential that is a sum of terms, on real Dask worker processes."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers.peptides import build_ca_trace, build_random_peptide, write_pdb_or_skip
from helpers.planted_terms import (
    PLANTED_TERMS,
    build_true_potential,
    compute_r_and_slope,
    plant_sequences,
)

import tevol
from tevol.potentials.corpus import iter_proteins
from tevol.potentials.table_fitting import (
    compute_background_frequencies,
    compute_log_odds_terms,
    fit_term_weights,
)
from tevol.potentials.terms.catalog import TERM_SPECS
from tevol.potentials.terms.term import Term
from tevol.potentials.terms.view import ProteinView


@pytest.fixture(scope="module")
def corpus(peptide_corpus):
    return tevol.open_corpus(peptide_corpus)


@pytest.mark.very_slow
def test_fit_term_weights_compensates_for_rescaled_tables(corpus):
    true_potential = build_true_potential(1.5)
    views = list(map(ProteinView, iter_proteins(plant_sequences(true_potential, corpus))))
    scales = [0.5, 1, 2]
    rescaled_terms = [
        Term(term.form, scale * term.values)
        for term, scale in zip(true_potential.terms.values(), scales, strict=True)
    ]
    result = fit_term_weights(rescaled_terms, views, np.full(20, 0.05))
    sampling_sd = np.array([0.06, 0.02, 0.09])  # of weight * scale, measured over 12 seeds
    np.testing.assert_array_less(abs(result.weights * scales - 1), 3 * sampling_sd)


@pytest.mark.very_slow
def test_derive_recovers_planted_sum_of_terms(corpus, client):
    """The corpus has 4,000 residues, which determine the potential only approximately.

    tests/test_real_data.py repeats this test with more residues, on real backbones.
    """
    true_potential = build_true_potential(1.5)
    planted_corpus = plant_sequences(true_potential, corpus)
    fitted_potential = tevol.derive(
        planted_corpus[{"structure": slice(10, None)}],
        terms=PLANTED_TERMS,
        smoothing=2,
        client=client,
        progress=False,
    )
    held_out_corpus = planted_corpus.isel(structure=slice(10))
    r, slope = compute_r_and_slope(true_potential, fitted_potential, held_out_corpus)
    assert r > 0.5
    assert slope == pytest.approx(1, abs=0.25)


def test_log_odds_terms_favor_observed_torsions_and_normalize_unfolded_odds(corpus):
    views = list(map(ProteinView, iter_proteins(corpus)))
    terms = compute_log_odds_terms(
        {name: TERM_SPECS[name] for name in ("ramachandran", "unfolded")}, views
    )
    energies = terms["ramachandran"].values.reshape(24, 24)  # (φ, ψ), in steps of 15° from -180°
    assert energies[8, 9] < -3  # (-60, -45), the helix
    assert energies[22, 4] > 1  # (150, -120), which does not occur in the corpus
    odds = np.exp(terms["unfolded"].values[0])
    assert odds @ compute_background_frequencies(views) == pytest.approx(1, abs=0.02)
    assert odds[1] == odds[17]  # cysteine is assigned the value of valine
    assert odds.std() > 0.1


@pytest.mark.very_slow
def test_derive_command_applies_term_weights_and_its_fields_match_newton_fit(
    cli, client, peptide_corpus, peptide_files
):
    options = ["--terms", "Contacts+fields+ramachandran", "--classes", "torsion"]
    options += ["--folds", 2, "--smoothing", 1, "--weight", "ramachandran=2"]
    options += ["--scheduler", client.scheduler.address]
    result = cli("derive", peptide_corpus, *options, "-o", "p.nc", "--json")
    summary = json.loads(result.out)
    weights = {row["term"]: row["weight"] for row in summary["terms"]}
    assert weights == {"contacts": 1, "fields": 1, "ramachandran": 2, "composition": 1}
    # The perplexity is below 20 because the corpus's sequences depend on its torsion angles.
    assert float(summary["held-out perplexity"].split()[0]) < 18

    fields = tevol.load_potential("p.nc").tables["fields"]
    # The reference is a Newton fit of the same likelihood, with a different prior.
    reference = tevol.derive(peptide_corpus, estimator="pseudolikelihood", classes="torsion")
    field_contrast = fields.sel({"class": "alpha"}) - fields.sel({"class": "beta"})
    reference_contrast = reference.fields.loc["alpha"] - reference.fields.loc["beta"]
    assert np.corrcoef(field_contrast, reference_contrast)[0, 1] > 0.95
    assert np.polyfit(reference_contrast, field_contrast, 1)[0] == pytest.approx(1, abs=0.15)
    assert tevol.score(peptide_files / "p50.pdb", "p.nc", shuffles=100).z[0] > 3


@pytest.mark.very_slow
def test_derive_fits_near_zero_table_to_noise_and_selects_lowest_perplexity_smoothing(
    corpus, client
):
    rng = np.random.default_rng(0)
    random_codes = rng.integers(20, size=corpus.sizes["residue"], dtype=np.uint8)
    noise_corpus = corpus.assign(letters=corpus.letters.copy(data=random_codes))
    noise_potential = tevol.derive(
        noise_corpus, terms="torsion", smoothing=1, client=client, progress=False
    )
    noise_perplexity = float(noise_potential.about["held-out perplexity"].split()[0])
    assert noise_perplexity == pytest.approx(20, abs=0.3)
    assert abs(noise_potential.tables["torsion"]).max() < 0.3

    potential = tevol.derive(
        corpus, terms="torsion", smoothing=[1, 10], client=client, progress=False
    )
    perplexity_by_smoothing = {}
    for entry in potential.about["held-out perplexity"].split(", "):
        perplexity, smoothing = entry.split(" at ")
        perplexity_by_smoothing[smoothing] = float(perplexity)
    best_smoothing = min(perplexity_by_smoothing, key=perplexity_by_smoothing.get)
    assert potential.about["smoothing"] == best_smoothing


@pytest.mark.very_slow
def test_choose_command_accepts_terms_as_candidates(cli, client, peptide_corpus):
    options = ["--rule", "CA", "--classes", "none", "--estimator", "quasichemical"]
    options += ["--folds", 2, "--terms", "torsion", "--scheduler", client.scheduler.address]
    result = cli("choose", peptide_corpus, *options, "-o", "out", "--json")
    contact_row, torsion_row = pd.DataFrame(json.loads(result.out)).itertuples()
    assert torsion_row.z_shuffles > contact_row.z_shuffles + 4 * torsion_row.z_shuffles_stderr
    assert list(tevol.load_potential("out/design.nc").terms) == ["torsion", "composition"]


def test_derive_skips_structure_without_frames_and_warns(client, tmp_path):
    for seed in range(10):
        write_pdb_or_skip(tmp_path / f"in/{seed}.pdb", build_random_peptide(seed, 20))
    CA_atoms = build_ca_trace(range(20), 3.8 * np.arange(20)[:, None] * [1, 0, 0])
    write_pdb_or_skip(tmp_path / "in/trace.pdb", CA_atoms)
    with pytest.warns(tevol.StructureRemark):
        corpus = tevol.survey(tmp_path / "in", tmp_path / "c.zarr", client=client, progress=False)
    with (
        pytest.warns(UserWarning, match=r"(?s)1 of the structures.*trace.pdb.*frames"),
        pytest.raises(tevol.InputError, match="Cannot split 10 structures into folds=3"),
    ):
        tevol.derive(corpus, terms="burial")


@pytest.mark.parametrize(
    ("options", "message_fragment"),
    [
        ("--terms distanse -o p.nc", "Did you mean distance"),
        ("--terms distance -o p.csv", "--output must end with .nc"),
        ("-o p.nc", "--output must end with .csv unless --terms"),
        ("--smoothing 2 -o p.csv", "Only a sum of terms accepts smoothing"),
        ("--terms distance --smoothing 0 -o p.nc", "from 0.1 to 10"),
        ("--terms distance --weight local=1 -o p.nc", "the terms are distance"),
        ("--terms distance --weight distance -o p.nc", "--weight must assign one number"),
        ("--terms distance --weight distance=-1 -o p.nc", "0 or more"),
        ("--terms distance --estimator threading -o p.nc", "by pseudolikelihood"),
        ("--terms distance --flavors 60 -o p.nc", "term fields"),
        ("--terms distance --cutoff 8 -o p.nc", "contact rule applies only to the terms contacts"),
    ],
)
def test_derive_command_rejects_invalid_term_options(
    cli, peptide_corpus, options, message_fragment
):
    result = cli("derive", peptide_corpus, *options.split())
    assert result.status == 2, result.err
    assert message_fragment in result.err
