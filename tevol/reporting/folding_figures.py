"""Static figures of the foldable fractions, and of refolding under the estimated matrices."""

import xarray as xr

from tevol import plot
from tevol.foldability.refolding import refolding
from tevol.reporting.folding import REFOLDING_DESCRIPTION
from tevol.reporting.page import Page


def draw_foldable_fractions(page: Page, folding_results: dict[str, xr.Dataset]) -> None:
    """Add a panel for each result of `tevol.folding` in `folding_results`, titled with its key."""
    with page.add_panels(list(folding_results), "Bands span the conformations.") as axes:
        for ax, result in zip(axes, folding_results.values(), strict=True):
            plot.folding(result, ax)


def draw_refolding(
    page: Page,
    folding_results: dict[str, xr.Dataset],
    cells_by_system: dict[str, xr.Dataset],
    fit: xr.Dataset,
) -> None:
    """Add a panel for each system, of the fraction that refolds under the estimates in `fit`.

    Both dictionaries are keyed by system name. Each system is tested at the highest T_evol at
    which its median foldable fraction is at least half of its maximum.
    """
    refolded_fractions = {}
    for system_name, result in folding_results.items():
        # The variable "folders" is the fraction of each cell's sequences that fold.
        foldable_fraction = result["folders"].to_series().groupby("T_evol").median()
        if foldable_fraction.max() > 0:
            T_evol = foldable_fraction.index[foldable_fraction >= foldable_fraction.max() / 2].max()
            refolded = refolding(cells_by_system[system_name].sel(T_evol=T_evol), fit)["refolded"]
            refolded_fractions[f"{system_name}, T_evol = {T_evol:g}"] = refolded.compute()
    refolded_fractions = {
        title: fraction
        for title, fraction in refolded_fractions.items()
        if fraction.notnull().any()
    }
    if not refolded_fractions:
        page.add_paragraphs("Too few sequences fold under the true matrix for this test.")
        return
    caption = f"{REFOLDING_DESCRIPTION} Bands span the conformations."
    with page.add_panels(list(refolded_fractions), caption) as axes:
        for ax, fraction in zip(axes, refolded_fractions.values(), strict=True):
            plot.trend(fraction, "N_seq", ax).set_ylim(-0.02, 1.02)
