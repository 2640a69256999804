"""Apply an estimator to one block of cells, given as NumPy arrays."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import DISTINCT_PAIRS, PAIR_INDEX, Floats
from tevol.analysis.blockwise import Output
from tevol.analysis.cache import USER_CACHE_KEY, load_or_compute
from tevol.analysis.cells import CellReader, CellSource, validate_counts
from tevol.estimators.base import Estimator, Requirement, apply_gauge, mask_unobserved_pairs
from tevol.estimators.data import ContactData
from tevol.storage.schema import PAIR_DIMS

_OUTPUTS = {
    "epsilon": Output(float, PAIR_DIMS),
    "stderr": Output(float, PAIR_DIMS),
    "converged": Output(bool),
    "undetermined": Output(),
    "undetermined_one_body": Output(),
    "status": Output("U16"),
}


class BlockInverter:
    """The block function of `invert`, for `estimators`.

    `source` supplies the sequences of the estimators that run per cell, and `cache_directory` holds
    their saved fits. Unless `allow_unequilibrated`, a cell that is not equilibrated is skipped.
    """

    def __init__(
        self,
        estimators: Sequence[Estimator],
        source: CellSource | None,
        cache_directory: Path | None,
        allow_unequilibrated: bool,
    ) -> None:
        self._estimators = estimators
        self._source = source
        self._cache_directory = cache_directory
        self._allow_unequilibrated = allow_unequilibrated
        self._code_digests = {
            estimator.name: estimator.get_code_digest()
            for estimator in estimators
            if cache_directory and estimator.get_code_digest
        }

    @property
    def outputs(self) -> dict[str, Output]:
        """The variables that at least one of the estimators returns."""
        omitted_names = set()
        if not any(estimator.is_iterative for estimator in self._estimators):
            omitted_names = {"undetermined", "undetermined_one_body"}
            if not any(estimator.has_stderr for estimator in self._estimators):
                omitted_names.add("stderr")
        return {name: output for name, output in _OUTPUTS.items() if name not in omitted_names}

    def invert_block(
        self,
        *,
        estimator_indices: NDArray[np.int64],
        counts: Floats,
        equilibrated: NDArray[Any],
        unit_temperature: Floats,
        **inputs: NDArray[Any],
    ) -> dict[str, NDArray[Any]]:
        """Return the `outputs` of a block, which has one estimator.

        `inputs` has `gamma` and, as the estimators require, `cell_numbers`, `N_seq`, the
        frequencies `composition` (NaN if free) and the matrix `reference`.
        """
        estimator = self._estimators[estimator_indices.item(0)]
        has_data = (counts >= 0).all(axis=(-2, -1)) & (counts > 0).any(axis=(-2, -1))
        is_usable = has_data & ((equilibrated == 1) | self._allow_unequilibrated)
        counts = counts[is_usable]
        inputs = {name: values[is_usable] for name, values in inputs.items()}
        unit_temperature = unit_temperature[is_usable][:, None, None]

        fits = _allocate_results(counts.shape)
        if estimator.is_per_cell:
            assert self._source is not None
            arguments = (inputs[name] for name in ("N_seq", "gamma", "composition"))
            fit_cell = partial(self._fit_cell, estimator)
            self._source.map_cells(fit_cell, fits, inputs["cell_numbers"], counts, *arguments)
        else:
            options = {}
            if Requirement.REFERENCE in estimator.requirements:
                options["reference"] = inputs["reference"] / unit_temperature
            data = ContactData(counts, inputs["gamma"], inputs.get("composition"))
            estimate = estimator(data, **options)
            fits["epsilon"], fits["converged"][:] = estimate.epsilon, estimate.converged
        for name in ("epsilon", "stderr"):
            fits[name] = mask_unobserved_pairs(fits[name], counts, fits["converged"])
        if not estimator.has_site_fields:
            fits["epsilon"] = apply_gauge(fits["epsilon"], counts)

        results = _allocate_results(is_usable.shape + counts.shape[1:])
        for name, values in fits.items():
            results[name][is_usable] = values * unit_temperature if values.ndim > 1 else values
        # The report matches these strings.
        results["status"] = np.select(
            [~has_data, equilibrated != 1, ~results["converged"]],
            ["no data", "not equilibrated", "not converged"],
            "ok",
        )
        return results

    def _fit_cell(
        self,
        estimator: Estimator,
        cell: CellReader,
        counts: Floats,
        N_seq: int,
        gamma: float,
        composition: Floats,
    ) -> dict[str, Any]:
        """Fit ε/T for one cell and one N_seq, or load its saved fit."""
        data = cell.create_data(counts, N_seq, gamma, composition)
        code_digest = self._code_digests.get(estimator.name)
        cache_key = USER_CACHE_KEY if code_digest else estimator.cache_key
        # A formula has no key, because evaluating it is faster than reading a file.
        epsilon, stderr, converged, undetermined, undetermined_one_body = load_or_compute(
            self._cache_directory if cache_key else None,
            cache_key,
            data,
            partial(_run_estimator, estimator, data),
            *([np.frombuffer(code_digest, np.uint8), gamma] if code_digest else []),
        )
        results = {
            "epsilon": epsilon[PAIR_INDEX],
            "stderr": stderr[PAIR_INDEX],
            "converged": converged,
        }
        if estimator.is_iterative:
            results |= {
                "undetermined": undetermined,
                "undetermined_one_body": undetermined_one_body,
            }
        return results


def _allocate_results(matrix_shape: tuple[int, ...]) -> dict[str, NDArray[Any]]:
    """Allocate the numeric outputs of cells that have no fit; `matrix_shape` is (..., a, b)."""
    return {
        name: np.full(
            matrix_shape if output.core_dims else matrix_shape[:-2],
            np.nan if output.dtype is float else False,
        )
        for name, output in _OUTPUTS.items()
        if name != "status"
    }


def _run_estimator(estimator: Estimator, data: ContactData) -> tuple[Any, ...]:
    """Return the arrays of a saved fit, whose order must not change."""
    if estimator.is_iterative:
        validate_counts(data)
    estimate = estimator(data)
    stderr = data.counts * np.nan if estimate.stderr is None else estimate.stderr
    return (
        estimate.epsilon[DISTINCT_PAIRS],
        stderr[DISTINCT_PAIRS],
        estimate.converged,
        estimate.undetermined,
        estimate.undetermined_one_body,
    )
