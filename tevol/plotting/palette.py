"""Colours and markers of data series. The interactive report uses them without importing pyplot."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, colors

from tevol.estimators.registry import ESTIMATORS

# Paul Tol's "muted" scheme, which is designed for colour-blind readers.
INDIGO, ROSE, TEAL, OLIVE, WINE = "#332288", "#cc6677", "#44aa99", "#999933", "#882255"
CYAN, GREEN, SAND, PURPLE = "#88ccee", "#117733", "#ddcc77", "#aa4499"
PALETTE = (INDIGO, ROSE, TEAL, OLIVE, WINE, CYAN, GREEN, SAND, PURPLE)
# These extend the palette beyond nine colours. Each maximizes its distance from all earlier ones,
# in the worst case over normal vision and simulated protanopia, deuteranopia and tritanopia.
_EXTRA_COLOURS = ("#8877ff", "#bb99ff", "#aa0011", "#eeaa22", "#9944bb", "#88aa66")
_EXTRA_USER_COLOURS = ("#662266", "#cc77bb", "#554433", "#bbbb99", "#225500", "#cc4444")
EXTENDED_PALETTE = (*PALETTE, *_EXTRA_COLOURS, *_EXTRA_USER_COLOURS)
MARKERS = "os^Dv<>PX*"

# These are in the order of ESTIMATORS. The default estimators, and the first three user estimators,
# get colours from Tol's scheme.
_BUILT_IN_COLOURS = (
    ROSE,
    OLIVE,
    TEAL,
    INDIGO,
    CYAN,
    *_EXTRA_COLOURS[:2],
    SAND,
    *_EXTRA_COLOURS[2:],
)
_BUILT_IN_MARKERS = (*"s^vop<>dhH", (4, 1, 0), (6, 1, 0))
_USER_ESTIMATOR_COLOURS = (WINE, GREEN, PURPLE, *_EXTRA_USER_COLOURS)
_USER_ESTIMATOR_MARKERS = "DPX*x+12"


class SeriesStyle(NamedTuple):
    """The colour and the Matplotlib marker of one data series."""

    colour: str
    marker: Any


def get_estimator_styles(estimators: Iterable[str]) -> dict[str, SeriesStyle]:
    """Return the style of every built-in estimator and of each name in `estimators`.

    A built-in estimator has a fixed style. User estimators are assigned styles in the given order.
    """
    built_in_styles = map(SeriesStyle, _BUILT_IN_COLOURS, _BUILT_IN_MARKERS, strict=True)
    style_by_name = dict(zip(ESTIMATORS, built_in_styles, strict=True))
    user_names = [
        estimator_name
        for estimator_name in dict.fromkeys(estimators)
        if estimator_name not in style_by_name
    ]
    user_styles = map(
        SeriesStyle,
        itertools.cycle(_USER_ESTIMATOR_COLOURS),
        itertools.cycle(_USER_ESTIMATOR_MARKERS),
    )
    return style_by_name | dict(zip(user_names, user_styles, strict=False))


def get_estimator_colours(estimators: Iterable[str]) -> dict[str, str]:
    """Return the #rrggbb colour of every built-in estimator and of each name in `estimators`."""
    return {
        estimator_name: style.colour
        for estimator_name, style in get_estimator_styles(estimators).items()
    }


def get_sequential_colours(colour_count: int) -> list[str]:
    """Return `colour_count` #rrggbb colours from the viridis map, ordered from dark to light."""
    return [
        colors.to_hex(rgba) for rgba in colormaps["viridis"](np.linspace(0, 0.85, colour_count))
    ]


def get_series_styles(series_count: int, *, is_ordered: bool = False) -> list[SeriesStyle]:
    """Return `series_count` (colour, marker) styles, for a dimension other than `estimator`.

    The colours are sequential if `is_ordered` is true, and otherwise categorical.
    """
    colours = (
        get_sequential_colours(series_count) if is_ordered else itertools.cycle(EXTENDED_PALETTE)
    )
    return list(itertools.islice(map(SeriesStyle, colours, itertools.cycle(MARKERS)), series_count))
