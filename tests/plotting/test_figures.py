"""Test the data, layout, legends and colours of the plots in `tevol.plot`."""

import io
import itertools

import numpy as np
import pytest
import xarray as xr
from matplotlib import colors, pyplot
from matplotlib.figure import Figure

import tevol
from tevol.alphabet import AMINO_ACIDS, DISTINCT_PAIRS
from tevol.estimators.registry import ESTIMATORS
from tevol.papers.lattice.sections import add_comparison_table
from tevol.plotting import palette
from tevol.plotting.repeat_summary import summarize_repeats
from tevol.reporting.page import Page

CELL_LABELS = {"matrix": "MJ2", "T_evol": 50, "length": 12, "conformation": 1, "replica": 2}


def get_line_values(ax):
    """Return the y values of each line of `ax`, by label."""
    return {line.get_label(): list(line.get_ydata()) for line in ax.lines}


def get_error_bar_limits(ax):
    """Return [low, high] for each error bar of the first series of `ax`."""
    return [list(segment[:, 1]) for segment in ax.collections[0].get_segments()]


def get_legend_labels(legend):
    return [text.get_text() for text in legend.texts]


@pytest.mark.slow
def test_data_in_recovery_matrix_and_trend_plots_equal_the_input_values(small_store):
    dataset = tevol.open(small_store)
    fit = tevol.invert(dataset, "loops").sel(N_seq=1000).compute()
    cell_fit = fit.sel(CELL_LABELS)
    estimate = cell_fit.epsilon.squeeze().values
    truth = dataset.epsilon_true.sel(matrix="MJ2").values

    points = tevol.plot.recovery(cell_fit, dataset.epsilon_true, Figure().add_subplot()).lines[-1]
    np.testing.assert_array_equal(points.get_xdata(), truth[DISTINCT_PAIRS])
    assert np.nanstd(points.get_ydata() - estimate[DISTINCT_PAIRS]) < 1e-9

    [image] = tevol.plot.matrix(cell_fit.epsilon, Figure().add_subplot()).images
    np.testing.assert_array_equal(image.get_array().filled(np.nan), estimate)

    rmsd = tevol.compare(fit, dataset.epsilon_true).rmsd.compute()
    line_values = get_line_values(tevol.plot.trend(rmsd, "T_evol", Figure().add_subplot()))
    series_rmsd = rmsd.sel(matrix="MJ2", length=27)
    expected_medians = [series_rmsd.sel(T_evol=T_evol).median() for T_evol in (50, 80)]
    assert len(line_values) == 4
    np.testing.assert_allclose(line_values["loops, matrix = MJ2, length = 27"], expected_medians)

    with pytest.raises(tevol.InputError, match="Select one matrix"):
        tevol.plot.matrix(dataset.epsilon_true)


@pytest.fixture
def errors():
    """Yield errors with the dimensions (composition, T_evol, replica), and close all figures.

    At T_evol = 30, the median over the replicas is 26 for the free composition and 66 for the
    uniform one. At T_evol = 50, both are lower by 10.
    """
    offsets_by_dim = {
        "composition": {"free": 26, "uniform": 66},
        "T_evol": {50.0: -10, 30.0: 0},
        "replica": {0: -1, 1: 0, 2: 7},
    }
    terms = (create_labelled_array(dim, offsets) for dim, offsets in offsets_by_dim.items())
    yield sum(terms).rename("error")
    pyplot.close("all")


def create_labelled_array(dim, value_by_label):
    """Create a one-dimensional DataArray along `dim` from a mapping of labels to values."""
    return xr.DataArray(list(value_by_label.values()), {dim: list(value_by_label)})


def test_trend_takes_the_median_only_over_repeat_dimensions(errors):
    ax = tevol.plot.trend(errors, "T_evol", bound=errors.isel(composition=[1, 0]) / 2)
    assert get_line_values(ax) == {
        "composition = free": [26, 16],
        "composition = uniform": [66, 56],
        "Cramér-Rao bound, composition = free": [13, 8],
        "Cramér-Rao bound, composition = uniform": [33, 28],
    }
    assert get_legend_labels(ax.get_legend()) == list(get_line_values(ax))
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {25, 33, 15, 23}
    pooled_ax = tevol.plot.trend(errors, "T_evol", repeats=["composition", "replica"])
    assert list(get_line_values(pooled_ax).values()) == [[49, 39]]
    with pytest.raises(tevol.InputError, match=r"`repeats` .*Did you mean composition"):
        tevol.plot.trend(errors, "T_evol", repeats="compositions")


def test_trend_aligns_bound_to_the_plotted_labels_and_rejects_a_mismatch(errors):
    free_errors = errors.sel(composition="free")
    line_values = get_line_values(tevol.plot.trend(free_errors, "T_evol", bound=errors / 2))
    assert line_values["Cramér-Rao bound"] == [13, 8]
    with pytest.raises(tevol.InputError, match="bound has none of the composition labels"):
        tevol.plot.trend(free_errors, "T_evol", bound=errors.sel(composition="uniform"))
    with pytest.raises(tevol.InputError, match="bound has 2 labels along composition; select one"):
        tevol.plot.trend(free_errors.drop_vars("composition"), "T_evol", bound=errors)


def test_trend_with_too_many_lines_creates_panels_or_raises_if_ax_is_set(errors):
    errors_by_length = errors * xr.DataArray(range(1, 6), {"length": range(10, 15)})
    panels = tevol.plot.trend(errors_by_length, "T_evol").figure.axes
    assert [ax.get_title() for ax in panels] == ["composition = free", "composition = uniform"]
    assert [get_line_values(ax)["length = 11"] for ax in panels] == [[52, 32], [132, 112]]
    with pytest.raises(tevol.InputError, match="composition and length, which would take 10 lines"):
        tevol.plot.trend(errors_by_length, "T_evol", Figure().add_subplot())


def test_trend_draws_separate_lines_for_planar_and_3d_folds(errors):
    values = errors.sel(composition="free").rename(replica="conformation")
    values = values.assign_coords(planar=("conformation", [False, False, True]))
    line_values = get_line_values(tevol.plot.trend(values, "T_evol"))
    assert line_values == {"folds = 3D": [25.5, 15.5], "folds = planar": [33, 23]}


def test_comparison_table_rejects_values_that_vary_along_a_non_repeat_dimension(errors):
    with pytest.raises(tevol.InputError, match="varies along composition"):
        add_comparison_table(
            Page(""), [("", errors.sel(T_evol=30).rename("rmsd"), "46")], ["replica"]
        )


@pytest.mark.slow
def test_user_estimators_get_distinct_styles_and_escaped_labels(small_store):
    cell = tevol.open(small_store).sel(CELL_LABELS)
    names = ["_hidden", "loops", r"$\nonsense$", *(f"user{index}" for index in range(8))]
    fit = tevol.invert(cell, "loops").isel(estimator=[0] * 11).assign_coords(estimator=names)
    error = tevol.compare(fit, cell.epsilon_true).error
    styles_by_plot = []
    for ax in (
        tevol.plot.recovery(fit.sel(N_seq=1000), cell.epsilon_true, Figure().add_subplot()),
        tevol.plot.trend(error, "N_seq", Figure().add_subplot()),
    ):
        ax.figure.savefig(io.BytesIO(), format="svg")  # raises if a label is invalid mathtext
        assert len(ax.get_legend().texts) == len(names)
        styles_by_plot.append(
            [(line.get_color(), line.get_marker()) for line in ax.lines[-len(names) :]]
        )
    recovery_styles, trend_styles = styles_by_plot
    assert recovery_styles == trend_styles
    built_in_styles = palette.get_estimator_styles([])
    assert recovery_styles[1] == built_in_styles["loops"]
    user_styles = [recovery_styles[0], *recovery_styles[2:]]
    assert len({*user_styles, *built_in_styles.values()}) == 10 + len(ESTIMATORS)
    built_in_colours = {series_style.colour for series_style in built_in_styles.values()}
    assert not {colour for colour, _ in user_styles} & built_in_colours


def test_trend_assigns_lines_to_colours_and_panels_by_hue_row_and_col(errors):
    length_factors = create_labelled_array("length", {80: 2, 27: 1})
    estimator_offsets = create_labelled_array("estimator", {"loops": 0, "custom": 100})
    values = errors * length_factors + estimator_offsets
    figure = tevol.plot.trend(
        values, "T_evol", hue="length", row="estimator", col="composition"
    ).figure
    assert [ax.get_subplotspec().get_geometry()[:3] for ax in figure.axes] == [
        (2, 2, panel_index) for panel_index in range(4)
    ]
    assert figure.axes[2].get_title() == "custom\ncomposition = free"
    assert get_line_values(figure.axes[2]) == {"length = 27": [126, 116], "length = 80": [152, 132]}
    assert get_legend_labels(figure.legends[0]) == ["length = 27", "length = 80"]
    line_27, line_80 = figure.axes[0].lines
    assert line_27.get_marker() != line_80.get_marker()
    line_colours = [line_27.get_color(), line_80.get_color()]
    lightness_27, lightness_80 = convert_to_cielab(line_colours, NORMAL_VISION)[:, 0]
    assert lightness_27 < lightness_80


def test_trend_draws_a_line_for_each_label_of_an_unassigned_or_hue_dimension(errors):
    values = errors + create_labelled_array("estimator", {"loops": 0, "custom": 100})
    ax = tevol.plot.trend(values, "T_evol", hue="estimator")
    assert get_line_values(ax)["custom, composition = uniform"] == [166, 156]
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines}) == 4
    expected_labels = ["loops", "custom", "composition = free", "composition = uniform"]
    assert get_legend_labels(ax.get_legend()) == expected_labels

    ax = tevol.plot.trend(
        errors.sel(composition="free"), "T_evol", hue="replica", col="composition"
    )
    assert get_line_values(ax)["replica = 2"] == [33, 23]
    assert ax.get_title() == "composition = free"
    assert ax.figure.get_supxlabel() == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hue": "compositon"}, "hue is compositon.*Did you mean composition"),
        ({"col": "T_evol"}, "T_evol is both against and col"),
        ({"hue": ["replica"]}, "hue must be the name of one dimension"),
        ({"row": "replica", "ax": Figure().add_subplot()}, "combined with ax.*row='replica'"),
        ({"row": "replica", "col_wrap": 2}, "combined with row.*col_wrap=2"),
        ({"spread": "std"}, "'range', 'sd', 'stderr' or None, got 'std'"),
    ],
)
def test_trend_rejects_invalid_options(errors, options, message):
    with pytest.raises(tevol.InputError, match=message):
        tevol.plot.trend(errors, "T_evol", **options)


@pytest.mark.parametrize(
    ("spread", "half_width", "statistic_name"),
    [("sd", 19**0.5, "deviation"), ("stderr", (19 / 3) ** 0.5, "error")],
)
def test_trend_centres_error_bars_on_the_mean_and_names_the_statistic_in_the_caption(
    errors, spread, half_width, statistic_name
):
    ax = tevol.plot.trend(errors.sel(composition="free"), "T_evol", spread=spread)
    assert list(ax.lines[0].get_ydata()) == [28, 18]
    np.testing.assert_allclose(
        get_error_bar_limits(ax), np.add.outer([28, 18], [-half_width, half_width])
    )
    caption = ax.figure.get_supxlabel()
    assert caption == f"Points: mean of 3 replicas. Bars: ±1 standard {statistic_name}."


def test_trend_caption_and_error_bars_exclude_nan_repeats(errors):
    free_errors = errors.sel(composition="free")
    ax = tevol.plot.trend(
        free_errors.where(free_errors > 20), "T_evol", Figure().add_subplot(), spread="stderr"
    )
    assert ax.get_legend().get_title().get_text().startswith("Points: mean of 1 to 3 replicas.")
    assert [len(segment) for segment in ax.collections[0].get_segments()] == [2, 0]
    for spread in ("range", "sd", "stderr", None):
        ax = tevol.plot.trend(free_errors.where(free_errors.replica == 1), "T_evol", spread=spread)
        assert list(ax.lines[0].get_ydata()) == [26, 16]
        assert len(ax.collections) == 0
        assert ax.figure.get_supxlabel() == ""


def test_summarize_repeats_stderr_is_unbiased_for_correlated_replicas():
    rng = np.random.default_rng(0)
    trial_count = 4000
    draws = rng.normal(size=(trial_count, 5, 1)) + 0.3 * rng.normal(size=(trial_count, 5, 8))
    values = xr.DataArray(draws, dims=("trial", "conformation", "replica"))
    summary = summarize_repeats(values, ["replica", "conformation"], "stderr")
    assert "5 conformations, each averaged over its replicas" in summary.caption
    true_variance = (1 + 0.3**2 / 8) / 5
    tolerance = 4 * np.sqrt(2 / 4 / trial_count)  # four standard errors of the mean variance
    mean_variance = ((summary.high - summary.centre) ** 2).mean()
    assert mean_variance == pytest.approx(true_variance, rel=tolerance)
    # Treating all 40 values as independent must fail the same check.
    naive_variance = values.var(["conformation", "replica"], ddof=1).mean() / 40
    assert naive_variance != pytest.approx(true_variance, rel=tolerance)


def assert_legends_fit_without_overlap(figure):
    """Assert that `figure` has a legend, and that each is inside it and overlaps no axes."""
    figure.draw_without_rendering()
    legends = [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]
    assert legends
    for legend in legends:
        legend_box = legend.get_window_extent()
        assert figure.bbox.padded(1).count_contains(legend_box.corners()) == 4
        for ax in figure.axes:
            assert not legend_box.overlaps(ax.bbox.padded(-1))
            assert not legend_box.overlaps(ax.xaxis.get_tightbbox() or ax.bbox.padded(-1))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["default", "constrained", "none"])
def test_legends_are_inside_the_figure_and_outside_the_axes(small_store, errors, layout):
    """With the layout "default", tevol creates the figure; otherwise the caller passes `ax`."""
    dataset = tevol.open(small_store)
    cell = dataset.sel(CELL_LABELS)
    temperature_series = dataset.sel(
        {dim: label for dim, label in CELL_LABELS.items() if dim != "T_evol"}
    )
    fit = tevol.invert(cell, ["boltzmann", "loops"]).sel(N_seq=1000).compute()
    fractions = xr.Dataset(dict.fromkeys(["folders", "P_nat", "under_E_c"], errors[0] / 100))
    amino_acid_values = create_labelled_array("aa", dict.fromkeys(AMINO_ACIDS, 1))
    class_values = amino_acid_values * create_labelled_array("class", {"_in": 1, "$out": 2})
    for draw_plot in (
        lambda ax: tevol.plot.trend(errors, "composition", ax),
        lambda ax: tevol.plot.recovery(fit, cell.epsilon_true, ax),
        lambda ax: tevol.plot.folding(fractions, ax),
        lambda ax: tevol.plot.composition(temperature_series, ax),
        lambda ax: tevol.plot.diagnostics(temperature_series, "ess", ax),
        lambda ax: tevol.plot.by_class(class_values, ax),
        lambda ax: tevol.plot.term("oriented", "distance", ax, letter="K", partner=["E", "R"]),
    ):
        caller_ax = None if layout == "default" else Figure((4, 3.5), layout=layout).add_subplot()
        assert_legends_fit_without_overlap(draw_plot(caller_ax).figure)
    if layout == "default":
        assert_legends_fit_without_overlap(
            tevol.plot.trend(errors, "T_evol", hue="replica", col="composition").figure
        )


@pytest.mark.slow
def test_recovery_draws_and_captions_error_bars_only_if_the_fit_has_stderr(small_store):
    cell = tevol.open(small_store).sel(CELL_LABELS)
    fit = tevol.invert(cell, ["boltzmann", "loops"]).sel(N_seq=1000).compute()
    caption = tevol.plot.recovery(fit, cell.epsilon_true).figure.get_supxlabel()
    assert "Bars" not in caption
    fit["stderr"] = xr.full_like(fit.epsilon, 3).where(fit.estimator == "loops")
    ax = tevol.plot.recovery(fit, cell.epsilon_true)
    assert "Bars: ±1 standard error, for loops." in ax.figure.get_supxlabel()
    np.testing.assert_allclose(
        [np.ptp(segment[:, 1]) for segment in ax.collections[0].get_segments() if len(segment)], 6
    )
    pyplot.close("all")


# These matrices simulate colour vision deficiencies on linear RGB, at full severity. They are from
# Machado, Oliveira and Fernandes (2009).
NORMAL_VISION = np.eye(3)
VISION_MATRICES = {
    "normal": NORMAL_VISION,
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
RGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)


def convert_to_cielab(colours, vision_matrix):
    """Convert `colours`, as perceived under `vision_matrix`, to rows of (L*, a*, b*).

    A Euclidean distance of about 2 is a just noticeable difference.
    """
    srgb = colors.to_rgba_array(colours)[:, :3]
    linear_rgb = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    perceived_rgb = (linear_rgb @ np.transpose(vision_matrix)).clip(0, 1)
    xyz = perceived_rgb @ RGB_TO_XYZ.T / RGB_TO_XYZ.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return np.column_stack([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def compute_min_colour_distance(colours):
    """Compute the minimum CIELAB distance over all pairs of `colours` and all types of vision."""
    return min(
        np.linalg.norm(first_colour - second_colour)
        for vision_matrix in VISION_MATRICES.values()
        for first_colour, second_colour in itertools.combinations(
            convert_to_cielab(colours, vision_matrix), 2
        )
    )


def test_palettes_are_distinguishable_under_colour_vision_deficiencies():
    assert compute_min_colour_distance([*palette.PALETTE, "black"]) > 15
    assert (
        compute_min_colour_distance(list(palette.get_estimator_colours("abcdefghi").values())) > 13
    )
    assert compute_min_colour_distance(palette.get_sequential_colours(5)) > 13
    # Matplotlib's default colours fail the same check.
    assert compute_min_colour_distance(["tab:blue", "tab:orange", "tab:green", "tab:red"]) < 6
    estimator_styles = palette.get_estimator_styles("abcdefgh").values()
    assert len({series_style.marker for series_style in estimator_styles}) == 20
