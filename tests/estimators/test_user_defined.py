"""Test that a user-defined estimator works in every function and command that takes a built-in."""

import functools
import json
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.user_estimators import USER_ESTIMATOR_SOURCE

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.estimators.registry import resolve_estimator

STORE_SELECTION = {
    "matrix": "MJ2",
    "length": 27,
    "conformation": 0,
    "replica": [0, 1],
    "N_seq": 1000,
}


@pytest.fixture
def equivalent_estimators(tmp_path, monkeypatch):
    """Write user_code.py to a temporary working directory, and return three forms of Eq. 1.

    Eq. 1 is ε/T = -ln p(a, b). The forms are the built-in "boltzmann", a user's function of the
    counts, and a user's function of the sequences.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a file appends its directory
    Path("user_code.py").write_text(USER_ESTIMATOR_SOURCE)
    return ["boltzmann", "user_code.py:eq1", "user_code.py:recounted"]


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("gaussian:1", length=27, T_evol=60, N_seq=2000)


@dataclass
class CountEstimator:
    """A callable that applies Eq. 1 with a `pseudocount` and an offset, with Poisson errors."""

    pseudocount: float

    def __call__(self, data):
        counts = data.counts + self.pseudocount
        return tevol.Estimate(-np.log(counts * (1 + np.eye(20))) + 7, stderr=counts**-0.5)


def assert_estimators_agree(values):
    """Assert that `values` (estimator, ...) are the same for every estimator."""
    for estimator_name in values.estimator.values[1:]:
        np.testing.assert_allclose(values.sel(estimator=estimator_name), values[0], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("pooled_dims", [None, ["length", "T_evol"]])
def test_user_implementations_of_boltzmann_estimator_match_built_in(
    small_store, equivalent_estimators, pooled_dims
):
    dataset = tevol.open(small_store).sel(conformation=0, replica=0)
    result = tevol.analyze(dataset, equivalent_estimators, pool=pooled_dims, bound=False)
    assert result.estimator.values.tolist() == ["boltzmann", "eq1", "recounted"]
    assert result.epsilon.chunks
    for variable_name in ("epsilon", "error", "unseen"):
        assert_estimators_agree(result[variable_name].compute())


def test_user_estimator_receives_counts_sequences_composition_and_gamma(cell):
    received_data = []

    def record_data(data):
        received_data.append(data)
        return np.zeros((20, 20))

    tevol.invert(cell, record_data, gamma=2)
    [data] = received_data
    [batch] = data.batches()
    np.testing.assert_array_equal(data.counts, cell.counts[0])
    np.testing.assert_array_equal(batch.sequences, cell.sequences)
    np.testing.assert_array_equal(batch.contacts, cell.contacts)
    np.testing.assert_allclose(data.composition, np.bincount(batch.sequences.ravel()) / (27 * 2000))
    assert data.gamma == 2
    assert data.frequencies.sum() == pytest.approx(1)


def test_user_estimator_cannot_modify_the_dataset(cell):
    def overwrite_data(data):
        for batch in data.batches():
            batch.sequences[:] = 0
        data.counts[:] = 1
        return data.counts

    original_cell = cell.copy(deep=True)
    tevol.invert(cell, overwrite_data)
    xr.testing.assert_identical(cell, original_cell)


def test_analyze_matches_boltzmann_and_reports_coverage_for_callable_object(tmp_path):
    (tmp_path / "square.txt").write_text("RUL")  # one contact, for which Eq. 1 is exact
    dataset = tevol.sample("gaussian:1", tmp_path / "square.txt", T_evol=22, N_seq=20_000)
    estimators = {"exact": CountEstimator(1e-9), "boltzmann": "boltzmann"}
    result = tevol.analyze(dataset, estimators).squeeze("N_seq")
    assert result.unseen[0] > 0
    np.testing.assert_allclose(result.epsilon[0], result.epsilon[1], atol=1e-6)
    assert result.coverage[0] == pytest.approx(0.95, abs=4 * np.sqrt(0.05 * 0.95 / 170))
    assert result.coverage[1].isnull()
    assert result.excess[0] == pytest.approx(1, abs=0.35)


def test_user_estimator_may_return_labelled_matrix_in_any_order(cell):
    def estimate_reversed(data):
        table = pd.DataFrame(-np.log(data.frequencies), list(AMINO_ACIDS), list(AMINO_ACIDS))
        return table.iloc[::-1, ::-1]

    assert_estimators_agree(tevol.invert(cell, ["boltzmann", estimate_reversed]).epsilon)


@pytest.mark.slow
def test_user_estimator_runs_on_workers_without_its_source_files(
    small_store, client, equivalent_estimators
):
    Path("sibling_module.py").write_text("def negate(x):\n    return -x\n")
    Path("user_code.py").write_text(
        f"import sibling_module\n{USER_ESTIMATOR_SOURCE}\n"
        "def eq1(data):\n    return sibling_module.negate(np.log(data.frequencies))"
    )
    fit = tevol.invert(tevol.open(small_store).sel(STORE_SELECTION), equivalent_estimators)
    for filename in ("user_code.py", "sibling_module.py"):
        Path(filename).unlink()
    assert_estimators_agree(fit.epsilon.compute(scheduler=client))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "cause_pattern"),
    [
        (lambda data: 1 / 0, r"ZeroDivisionError: .*<lambda>, at line"),
        (lambda data: np.zeros(20), r"returned a matrix of shape \(20,\)"),
        (lambda data: tevol.Estimate(data.counts, -data.counts), "negative stderr"),
        (lambda data: None, "returned None"),
        (lambda data: np.triu(data.counts), "not symmetric"),
        (lambda data: tevol.Estimate(data.counts, [1]), r"a stderr of shape \(1,\)"),
    ],
)
def test_estimator_error_names_estimator_cell_and_cause(
    small_store, client, function, cause_pattern
):
    stored_cell = tevol.open(small_store).sel(STORE_SELECTION | {"T_evol": 50, "replica": 1})
    labels = "matrix=MJ2 T_evol=50 composition=free length=27 conformation=0 replica=1 N_seq=1000"
    pattern = f"invalid failed on the cell {labels}: .*{cause_pattern}"
    for scheduler in ("threads", client):
        with pytest.raises(tevol.InputError, match=pattern):
            tevol.invert(stored_cell, {"invalid": function}).compute(scheduler=scheduler)


def test_incomplete_or_unconverged_user_estimate_is_all_nan(cell):
    def return_nan_diagonal(data):
        return np.where(np.eye(20), np.nan, data.counts)

    def return_masked_diagonal(data):
        return np.ma.array(data.counts, mask=np.eye(20))

    def return_unconverged(data):
        return tevol.Estimate(None, converged=False)

    fit = tevol.invert(cell, [return_nan_diagonal, return_masked_diagonal, return_unconverged])
    assert (fit.status == "not converged").all()
    assert fit.epsilon.isnull().all()


@pytest.mark.parametrize(
    ("estimator", "pattern"),
    [
        ("missing.py:f", "no file missing.py"),
        ("user_code.py:eq2", "'eq2'.*Did you mean eq1"),
        ("invalid_syntax.py:f", "SyntaxError"),
        ("no.such.module:f", "ModuleNotFoundError"),
        (CountEstimator, "CountEstimator is a class"),
        ([CountEstimator(1), CountEstimator(2)], "Two estimators .* name 'CountEstimator'"),
    ],
)
@pytest.mark.usefixtures("equivalent_estimators")
def test_invert_rejects_invalid_estimator_argument(cell, estimator, pattern):
    Path("invalid_syntax.py").write_text("def f(:")
    with pytest.raises(tevol.InputError, match=pattern):
        tevol.invert(cell, estimator)


# The result depends on a global, a method and an imported module. The set literal has a different
# order in each process. Each call appends one character to calls.log.
LOGGING_ESTIMATOR_TEMPLATE = """
import numpy as np
SCALE = {scale}
class LoggingEstimator:
    def __call__(self, data):
        import sibling_module
        assert "A" in {{"A", "C", "D"}}
        open("calls.log", "a").write("x")
        return self.compute_log(data.frequencies) * SCALE * sibling_module.get_factor()
    def compute_log(self, p):
        return {sign}np.log(p)
estimator = LoggingEstimator()
"""


@pytest.mark.slow
@pytest.mark.usefixtures("equivalent_estimators")
def test_saved_fits_are_reused_until_the_estimator_code_changes(cell):
    boltzmann_slope = tevol.analyze(cell, "boltzmann").slope.item()

    def count_estimator_calls(scale=1, sign="-", factor=1, comment=""):
        """Write this version of the estimator, check its result, and return its call count."""
        source = comment + LOGGING_ESTIMATOR_TEMPLATE.format(scale=scale, sign=sign)
        Path("logged.py").write_text(source)
        Path("sibling_module.py").write_text(f"def get_factor():\n    return {factor}\n")
        sys.modules.pop("sibling_module", None)
        Path("calls.log").write_text("")
        slope = tevol.analyze(cell, "logged.py:estimator", save="fits", bound=False).slope.item()
        assert slope == pytest.approx(boltzmann_slope * scale * factor * (1 if sign == "-" else -1))
        return len(Path("calls.log").read_text())

    assert count_estimator_calls() == 1
    assert count_estimator_calls() == 0
    assert count_estimator_calls(comment="# a comment\n") == 0
    assert count_estimator_calls(scale=2) == 1
    assert count_estimator_calls(sign="+") == 1
    assert count_estimator_calls(factor=30) == 1
    assert count_estimator_calls() == 0

    # Another process computes the same digest, and so would reuse the fits too.
    script = (
        "from tevol.estimators.registry import resolve_estimator;"
        "print(resolve_estimator('logged.py:estimator').get_code_digest().hex())"
    )
    subprocess_digest = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    assert subprocess_digest == resolve_estimator("logged.py:estimator").get_code_digest().hex()


def test_lazy_result_ignores_later_changes_to_the_estimator(cell, tmp_path):
    def compute_error(estimator, dataset=cell, **options):
        return tevol.analyze(dataset, estimator, bound=False, **options).error

    pseudocounts = (1, 500)
    expected = [compute_error(CountEstimator(pseudocount)).item() for pseudocount in pseudocounts]
    mutable_estimator = CountEstimator(0)
    lazy_errors = []
    for pseudocount in pseudocounts:
        mutable_estimator.pseudocount = pseudocount
        lazy_errors.append(compute_error(mutable_estimator, cell.chunk(), save=tmp_path))
    assert [error.values.item() for error in lazy_errors] == pytest.approx(expected)
    assert compute_error(CountEstimator(1), save=tmp_path).item() == pytest.approx(expected[0])

    # An estimator's own side effects do not count as changes by the user, and remain visible.
    calls = []

    def record_call(data):
        calls.append(1)
        return data.counts

    compute_error(record_call, cell.chunk()).compute()
    assert calls == [1]


@pytest.mark.slow
def test_workers_run_estimator_with_caches_and_reject_estimator_with_lock(cell, client):
    @functools.lru_cache
    def get_one_recursively(depth=2):
        return get_one_recursively(depth - 1) if depth else 1

    class CachingEstimator:
        @functools.cached_property
        def sign(self):
            return -get_one_recursively()

        def __call__(self, data):
            return self.sign * np.log(data.frequencies)

    fit = tevol.invert(cell.chunk(), ["boltzmann", CachingEstimator()])
    assert_estimators_agree(fit.epsilon.compute(scheduler=client))

    lock = threading.Lock()
    unpicklable_fit = tevol.invert(cell.chunk(), lambda data: lock and data.counts)
    assert unpicklable_fit.converged.all()  # it still runs on threads
    with pytest.raises(tevol.InputError, match=r"cannot be pickled.*lock.*sent to a worker"):
        unpicklable_fit.compute(scheduler=client)


def test_code_digest_depends_on_attributes_closures_globals_and_partial_arguments():
    def create_closure(value):
        return lambda data: data.counts * value

    def create_function_with_attribute(value):
        def get_counts(data):
            return data.counts

        get_counts.value = value
        return get_counts

    def create_function_with_dynamic_lookup(value):
        namespace = {}
        exec(f"def get_value(): return {value}", namespace)
        exec("def call_by_name(data): return globals()['get_value']()", namespace)
        return namespace["call_by_name"]

    def create_partial(value):
        return functools.partial(np.multiply, value)

    for create_estimator in (
        CountEstimator,
        create_closure,
        create_function_with_attribute,
        create_function_with_dynamic_lookup,
        create_partial,
    ):
        digest = resolve_estimator(create_estimator(1)).get_code_digest()
        assert resolve_estimator(create_estimator(1)).get_code_digest() == digest
        assert resolve_estimator(create_estimator(2)).get_code_digest() != digest


@pytest.mark.very_slow
def test_analyze_export_and_report_commands_accept_user_estimators(
    cli, small_store, equivalent_estimators
):
    options = []
    for estimator in equivalent_estimators:
        options += ["--estimator", estimator]
    options += ["-s", "length=27", "-s", "replica=0", "-s", "conformation=0"]
    table = pd.DataFrame(json.loads(cli("analyze", small_store, *options, "--json").out))
    total_errors = table.groupby("estimator").error.sum()
    assert total_errors["eq1"] == pytest.approx(total_errors["boltzmann"])
    assert total_errors["recounted"] == pytest.approx(total_errors["boltzmann"])
    assert table.bound.notnull().all()

    assert cli("export", small_store, *options, "--variable", "epsilon", "-o", "e.csv").status == 0
    assert set(pd.read_csv("e.csv").estimator) == set(total_errors.index)

    assert cli("report", small_store, *options, "-s", "matrix=MJ2", "-s", "T_evol=50").status == 0
    assert "recounted" in Path("report.html").read_text()


def test_infer_and_refolding_accept_user_estimators(cell, equivalent_estimators):
    records = ("".join(AMINO_ACIDS[code] for code in codes) for codes in cell.sequences.values)
    Path("a.fasta").write_text("".join(f">s\n{record}\n" for record in records))
    np.savetxt("fold.txt", cell.xyz, "%d")
    fit = tevol.invert(cell, equivalent_estimators).squeeze("N_seq")
    for estimator in equivalent_estimators:
        inferred = tevol.infer("a.fasta", "fold.txt", estimator=estimator, T_evol=60)
        np.testing.assert_allclose(inferred.epsilon, fit.epsilon[0], atol=1e-9)
    refolded_fractions = tevol.refolding(cell, fit, sequences=20, sample=300).refolded
    assert refolded_fractions.notnull().all()
    assert_estimators_agree(refolded_fractions)


@pytest.mark.very_slow
def test_derive_and_choose_accept_user_estimators(peptide_corpus, client, equivalent_estimators):
    built_in_estimator, counts_estimator, sequences_estimator = equivalent_estimators
    expected = tevol.derive(peptide_corpus, estimator=built_in_estimator, cutoff=20)
    counts_potential = tevol.derive(peptide_corpus, estimator=counts_estimator, cutoff=20)
    with pytest.warns(UserWarning, match="recounted reads the sequences"):
        sequences_potential = tevol.derive(peptide_corpus, estimator=sequences_estimator, cutoff=20)
    for potential in (counts_potential, sequences_potential):
        np.testing.assert_allclose(potential.epsilon, expected.epsilon, atol=1e-9)
    np.testing.assert_allclose(counts_potential.stderr, expected.stderr)
    assert counts_potential.about["estimator"] == "eq1"

    choice = tevol.choose(
        peptide_corpus,
        estimators=[CountEstimator(1), "quasichemical"],
        rules="CA:20",
        classes="none",
        folds=2,
        client=client,
        progress=False,
    )
    assert choice.candidates.estimator.tolist() == ["CountEstimator", "quasichemical"]
    assert choice.candidates.z_shuffles.notnull().all()
