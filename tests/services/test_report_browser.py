"""Test the HTML report in Chromium: each control works, and its numbers match the library's."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers.support import wait_until
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select

import tevol
from tevol.reporting import sweep_report

# These labels contain HTML, TeX and Bokeh tooltip syntax, which the page must display as text.
MATRIX_LABELS = ["</script><img src=x onerror=alert(1)>", "$$x^2$$ @x @{y} <!--"]
CUSTOM_ESTIMATOR_LABEL = "<img src=y onerror=alert(2)>$$y$$ @tip"
ESTIMATORS = {
    "loops": "loops",
    "pseudolikelihood": "pseudolikelihood",
    CUSTOM_ESTIMATOR_LABEL: "boltzmann",
}
REPEAT_DIMS = ["conformation", "replica"]
UPPER_TRIANGLE_INDICES = np.triu_indices(20)
UNEQUILIBRATED_CELL = {
    "matrix": MATRIX_LABELS[0],
    "T_evol": 80,
    "length": 12,
    "conformation": 1,
    "replica": 0,
}

GET_PANELS_SCRIPT = """
return [...document.querySelectorAll(`#${arguments[0]} figure`)].map((figure) => ({
  title: figure.firstChild.textContent,
  caption: figure.lastChild.textContent,
  y_scale: figure.view?.model.y_scale.type,
  color_limit: figure.view?.model.below[1]?.color_mapper.high,
  renderers: (figure.view?.model.renderers ?? []).map(({ name, glyph, data_source }) => (
    { name, glyph: glyph.type, ...data_source.data }
  )),
}));
"""


class ReportPage:
    """This page object opens the report at `path`, in a viewport of `width` CSS pixels.

    Each `selector` is a CSS selector. Each `view_id` is the element ID of one of the page's views.
    """

    def __init__(self, browser, path, width=1280):
        self.browser = browser
        device_metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", device_metrics)
        browser.get(Path(path).absolute().as_uri())
        self.wait_until_drawn()

    def find_elements(self, selector):
        return self.browser.find_elements("css selector", selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def get_texts_including_shadow_dom(self, selector):
        """Return the texts of the elements that match `selector`, also in Bokeh's shadow trees."""
        script = """
        const listDescendants = (root) => [...root.querySelectorAll("*")].flatMap(
          (e) => [e, ...(e.shadowRoot ? listDescendants(e.shadowRoot) : [])]);
        return listDescendants(document)
          .filter((e) => e.matches(arguments[0])).map((e) => e.textContent);
        """
        return self.browser.execute_script(script, selector)

    def wait_until_drawn(self):
        """Wait until no view is busy, and assert that the console has no warning or error."""
        wait_until(lambda: not self.find_elements("[aria-busy=true]"), 60)
        # The console also logs any request that the page's Content Security Policy blocks.
        log_entries = self.browser.get_log("browser")
        assert [entry for entry in log_entries if entry["level"] != "INFO"] == []

    def select_options(self, view_id, **option_by_menu):
        """Select an option by its text in each named menu of a view, and return its panels."""
        for menu_name, option in option_by_menu.items():
            [menu] = self.find_elements(f"#{view_id} select[name={menu_name}]")
            option_texts = self.get_texts(f"#{view_id} [name={menu_name}] option")
            Select(menu).select_by_index(option_texts.index(str(option)))
        self.wait_until_drawn()
        return self.get_panels(view_id)

    def click_element(self, selector, index=0):
        self.find_elements(selector)[index].click()
        self.wait_until_drawn()

    def get_panels(self, view_id):
        """Return a dictionary for each panel of a view, with the keys in `GET_PANELS_SCRIPT`."""
        return self.browser.execute_script(GET_PANELS_SCRIPT, view_id)

    def hover_data_point(self, view_id, x, y):
        """Move the pointer to the data coordinates (x, y) in the first plot of a view."""
        script = """
        const {view} = document.querySelector(`#${arguments[0]} figure`);
        view.el.scrollIntoView({block: "center"});
        const {left, top} = view.el.getBoundingClientRect(), {x_scale, y_scale} = view.frame;
        return [left + x_scale.compute(arguments[1]), top + y_scale.compute(arguments[2])];
        """
        viewport_position = self.browser.execute_script(script, view_id, x, y)
        actions = ActionChains(self.browser)
        actions.w3c_actions.pointer_action.move_to_location(*map(round, viewport_position))
        actions.perform()


def find_renderers(panel, glyph_type, name=None):
    """Return the data columns of each renderer in `panel` with `glyph_type` and any `name`."""
    return [
        renderer
        for renderer in panel["renderers"]
        if renderer["glyph"] == glyph_type and name in (None, renderer["name"])
    ]


def assert_plotted_values_match(plotted_values, expected, atol=0):
    """Compare the flat list `plotted_values`, in which None means NaN, with `expected`."""
    np.testing.assert_allclose(
        np.array(plotted_values, float), np.ravel(expected), rtol=1e-5, atol=atol
    )


def read_heat_map(panel):
    """Return the values of the heat map in `panel`, with shape (20, 20)."""
    [squares] = find_renderers(panel, "Rect")
    matrix = np.zeros((20, 20))
    matrix[squares["x"], squares["y"]] = np.array(squares["fill_color"], float)
    return matrix


@pytest.fixture(scope="module")
def report(client, tmp_path_factory):
    """Write a report, and return its path, its dataset and the result of `analyze`.

    The report gets T_evol unsorted. The two returned datasets are sorted by T_evol, like its plots.
    """
    directory = tmp_path_factory.mktemp("report")
    report_path = directory / "page.html"
    grid = {"matrix": ["gaussian:1", "MJ2"], "T_evol": [50, 20, 80], "length": [12, 18]}
    grid |= {"conformation": [0, 1], "replica": [0, 1], "N_seq": [30, 100, 400]}
    spec = tevol.Spec(seed=1, grid=grid)
    dataset = tevol.run(spec, directory / "s.zarr", client=client).compute()
    dataset = dataset.assign_coords(matrix=MATRIX_LABELS)
    dataset.equilibrated.loc[UNEQUILIBRATED_CELL] = False
    dataset.rhat.loc[UNEQUILIBRATED_CELL] = 1.5
    with pytest.warns(UserWarning, match="T_evol=80"):
        tevol.write_report(dataset, report_path, ESTIMATORS, save=directory / "fits")
    result = tevol.analyze(dataset, ESTIMATORS, save=directory / "fits").compute()
    return report_path, dataset.sortby("T_evol"), result.sortby("T_evol")


def test_recovery_curves_match_analyze_for_each_control(browser, report):
    report_path, _, result = report
    page = ReportPage(browser, report_path)
    # The initial metric is the error, which has a logarithmic axis.
    assert page.get_panels("recovery")[0]["y_scale"] == "LogScale"

    panels = page.select_options("recovery", measure="RMSD")
    systems = [
        {"matrix": matrix, "length": length} for matrix in MATRIX_LABELS for length in (12, 18)
    ]
    for panel, system in zip(panels, systems, strict=True):
        assert panel["title"] == "matrix = {matrix}, length = {length}".format(**system)
        for estimator, band in zip(ESTIMATORS, find_renderers(panel, "VArea"), strict=True):
            rmsd = result.rmsd.sel(system).sel(N_seq=400, estimator=estimator)
            [markers] = find_renderers(panel, "Scatter", estimator)
            assert markers["x"] == [20, 50, 80]
            assert_plotted_values_match(markers["y"], rmsd.median(REPEAT_DIMS))
            assert_plotted_values_match(band["y1"], rmsd.min(REPEAT_DIMS))
            assert_plotted_values_match(band["y2"], rmsd.max(REPEAT_DIMS))
    has_warning = ["not equilibrated: 1." in panel["caption"] for panel in panels]
    assert has_warning == [True, False, False, False]
    assert "median of 3 of 4 cells" in find_renderers(panels[0], "Scatter", "loops")[0]["tip"][2]

    labels = {"matrix": MATRIX_LABELS[1], "T_evol": 20, "N_seq": 100, "replica": 1}
    [panel] = page.select_options("recovery", x="length", **labels, measure="error and its bound")
    medians = result.sel(labels).median("conformation")
    assert_plotted_values_match(
        find_renderers(panel, "Scatter", CUSTOM_ESTIMATOR_LABEL)[0]["y"],
        medians.error.sel(estimator=CUSTOM_ESTIMATOR_LABEL),
    )
    assert_plotted_values_match(find_renderers(panel, "Scatter", "bound")[0]["y"], medians.bound)
    assert panel["y_scale"] == "LogScale"

    page.click_element("#recovery [name=log]")
    page.click_element("#recovery [name=estimator]")  # hides the first estimator
    assert page.get_panels("recovery")[0]["y_scale"] == "LinearScale"
    legend_texts = page.get_texts("#recovery .legend span")
    assert legend_texts == ["■pseudolikelihood", f"▲{CUSTOM_ESTIMATOR_LABEL}", "╌bound"]

    panels = page.select_options(
        "recovery", measure="pairs never seen", x="matrix", hue="N_seq", length=12
    )
    panel_estimators = [panel["title"].split(" = ")[1] for panel in panels]
    assert panel_estimators == ["pseudolikelihood", CUSTOM_ESTIMATOR_LABEL]
    unobserved_counts = result.unseen.sel(
        estimator=CUSTOM_ESTIMATOR_LABEL, T_evol=20, length=12, N_seq=30, replica=1
    )
    assert_plotted_values_match(
        find_renderers(panels[1], "Scatter", "N_seq = 30")[0]["y"],
        unobserved_counts.median("conformation"),
    )

    split_options = dict.fromkeys(["T_evol", "length", "replica"], "a panel for each")
    first_page_panels = page.select_options("recovery", **split_options)
    page.click_element("#recovery [name=Next]")
    assert page.get_texts("#recovery .pager span") == ["Panels 13 to 24 of 24"]
    second_page_panels = page.get_panels("recovery")
    assert len({panel["title"] for panel in first_page_panels + second_page_panels}) == 24


def test_thermodynamics_folding_and_diagnostics_curves_match_python_api_results(browser, report):
    report_path, dataset, result = report
    page = ReportPage(browser, report_path)

    # The last label of every axis would be missing from a page that truncated the grid.
    last_labels = {"matrix": MATRIX_LABELS[1], "length": 18, "conformation": 1, "replica": 1}
    last_cells = dataset.sel(last_labels)
    for view_id, variable_name, menu_text, expected in (
        ("thermodynamics", "entropy", "entropy", tevol.thermodynamics(last_cells)),
        ("folding", "folders", "share that fold", tevol.folding(last_cells, sequences=1000)),
    ):
        [panel] = page.select_options(view_id, **last_labels, measure=menu_text)
        expected_values = expected[variable_name]
        assert_plotted_values_match(find_renderers(panel, "Scatter")[0]["y"], expected_values)
        upper_limits = expected_values + 2 * expected[f"{variable_name}_stderr"]
        assert_plotted_values_match(find_renderers(panel, "Segment")[0]["y1"], upper_limits)

    cell = last_labels | {"matrix": MATRIX_LABELS[0], "T_evol": 20}
    refolded = tevol.refolding(dataset.sel(cell), result.sel(cell), sequences=200).refolded
    [panel] = page.select_options("refolding", **cell)
    assert_plotted_values_match(
        find_renderers(panel, "Scatter", "loops")[0]["y"], refolded.sel(estimator="loops")
    )

    [crosses] = find_renderers(page.get_panels("diagnostics")[0], "Scatter", "not equilibrated")
    assert crosses["x"] == [80]
    assert crosses["y"] == [1.5]


def test_cell_view_and_table_match_analyze_and_escape_labels_on_narrow_screen(browser, report):
    report_path, dataset, result = report
    page = ReportPage(browser, report_path, width=390)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390

    # A marker's tooltip shows the label as text, and a click on the marker opens its cell.
    [markers] = find_renderers(page.get_panels("recovery")[0], "Scatter", CUSTOM_ESTIMATOR_LABEL)
    page.hover_data_point("recovery", markers["x"][0], markers["y"][0])
    wait_until(
        lambda: any(
            CUSTOM_ESTIMATOR_LABEL in tooltip
            for tooltip in page.get_texts_including_shadow_dom(".bk-tooltip-content")
        ),
        10,
    )
    assert page.get_texts_including_shadow_dom("img") == []
    ActionChains(browser).click().perform()
    expected_labels = "T_evol = 20, composition = free, length = 12, conformation = 0, replica = 0"
    wait_until(lambda: expected_labels in page.get_texts("#cell p")[0], 10)

    # The cell view has the matrices, metrics, composition and contacts of the selected cell.
    cell = {"matrix": MATRIX_LABELS[1], "T_evol": 50, "length": 18, "conformation": 1, "replica": 1}
    fit_labels = cell | {"N_seq": 100, "estimator": "pseudolikelihood"}
    scatter_panel, truth_panel, estimate_panel, residual_panel, composition_panel, chain_panel = (
        page.select_options("cell", **fit_labels)
    )
    fit = result.sel(fit_labels).squeeze()
    residual = (fit.epsilon - fit.epsilon_true).values
    residual -= np.nanmean(residual[UPPER_TRIANGLE_INDICES])
    assert_plotted_values_match(read_heat_map(truth_panel).ravel(), fit.epsilon_true)
    assert_plotted_values_match(read_heat_map(residual_panel).ravel(), residual, atol=0.005)
    assert_plotted_values_match(
        read_heat_map(estimate_panel).ravel(), fit.epsilon_true + residual, atol=0.005
    )
    expected_color_limit = pytest.approx(np.nanmax(abs(residual)))
    assert residual_panel["color_limit"] == expected_color_limit
    assert truth_panel["color_limit"] != expected_color_limit
    [crosses] = find_renderers(residual_panel, "Scatter")
    unobserved_count = (fit.counts == 0).sum()
    assert unobserved_count > 0
    assert len(crosses["x"]) == unobserved_count
    assert not fit.counts.values[crosses["x"], crosses["y"]].any()
    [error_bars] = find_renderers(scatter_panel, "Segment")
    standard_errors = fit.stderr.values[UPPER_TRIANGLE_INDICES]
    assert_plotted_values_match(
        np.subtract(error_bars["y1"], error_bars["y0"]),
        4 * standard_errors[standard_errors > 0],
        atol=0.01,
    )
    metric_header = page.get_texts("#cell th")
    metric_row = page.get_texts("#cell tr:nth-child(3) td")
    for metric in ("rmsd", "error", "bound", "r", "slope", "unseen"):
        displayed_value = float(metric_row[metric_header.index(metric)])
        assert displayed_value == pytest.approx(fit[metric].item(), rel=1e-3)
    residue_counts = np.bincount(dataset.sequences.sel(cell).values.ravel(), minlength=20)
    assert_plotted_values_match(
        find_renderers(composition_panel, "VBar")[0]["top"],
        residue_counts / residue_counts.sum(),
        atol=1e-5,
    )
    contact_count = dataset.n_contacts.sel(length=18, conformation=1)
    assert len(find_renderers(chain_panel, "Segment")[0]["x0"]) == contact_count

    unequilibrated_panels = page.select_options("cell", **UNEQUILIBRATED_CELL)
    assert unequilibrated_panels[0]["title"] == "No estimate by pseudolikelihood"
    assert "not equilibrated" in page.get_texts("#cell .warning")[0]

    # The recovery table can be paginated, filtered and sorted.
    def read_table_column(column_index):
        texts = page.get_texts(f"#table + .table td:nth-child({column_index + 1})")
        return [float(text) for text in texts]

    assert page.get_texts("#table .pager span") == ["Rows 1 to 100 of 108"]
    page.click_element("#table [name=Next]")
    assert len(page.find_elements("#table + .table tr")) == 1 + 8  # includes the header
    page.select_options("table", matrix=MATRIX_LABELS[1], estimator=CUSTOM_ESTIMATOR_LABEL)
    error_column = page.get_texts("#table + .table th").index("error")
    errors = result.error.sel(matrix=MATRIX_LABELS[1], estimator=CUSTOM_ESTIMATOR_LABEL)
    ascending_medians = np.sort(errors.median(REPEAT_DIMS), axis=None)
    for expected_medians in (ascending_medians, ascending_medians[::-1]):
        page.click_element("#table + .table th button", error_column)
        assert read_table_column(error_column) == pytest.approx(expected_medians, rel=0.006)
    for column_offset, expected_extremes in (
        (1, errors.min(REPEAT_DIMS)),
        (2, errors.max(REPEAT_DIMS)),
    ):
        displayed_extremes = sorted(read_table_column(error_column + column_offset))
        assert displayed_extremes == pytest.approx(np.sort(expected_extremes, axis=None), rel=0.006)

    assert page.get_texts_including_shadow_dom("img") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_report_supports_selection_phylogeny_planar_folds_and_matrix_limit(
    browser, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("flat.txt").write_text("FFFUBBBUFFF")
    Path("solid.txt").write_text("RRULLFRRDLL")
    grid = {"matrix": "gaussian:1", "T_evol": [40, np.inf], "N_seq": [50, 200]}
    grid |= {"conformation": ["flat.txt", "solid.txt"], "selection": [0, 2]}
    grid |= {"phylogeny": ["none", "star:5:0.2"]}
    dataset = tevol.run(tevol.Spec(seed=1, grid=grid), "s.zarr", client=client).compute()
    monkeypatch.setattr(sweep_report, "MAX_MATRIX_COUNT", 16)
    # A fraction above 1 disables refolding, which is slow for cells under selection.
    monkeypatch.setattr(sweep_report, "MIN_FOLDABLE_FRACTION", 2)
    with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
        tevol.write_report(dataset, "page.html", "loops")
        result = tevol.analyze(dataset, "loops")
        errors = result.error.sel(N_seq=200).median("conformation").squeeze()
    assert any("only those at N_seq = 200" in str(warning.message) for warning in recorded_warnings)

    page = ReportPage(browser, "page.html")
    [panel] = page.select_options("recovery", measure="error", selection=2, hue="phylogeny")
    [markers] = find_renderers(panel, "Scatter", "phylogeny = star:5:0.2")
    assert_plotted_values_match(markers["y"], errors.sel(selection=2, phylogeny="star:5:0.2"))
    assert find_renderers(panel, "Line") == []  # no line connects to the point at T_evol = inf
    assert markers["fill_color"] == ["white"] * 2
    assert "no selection on P_nat (loops)" in panel["caption"]
    [panel] = page.select_options("recovery", x="selection", T_evol="inf")
    [markers] = find_renderers(panel, "Scatter", "phylogeny = none")
    assert_plotted_values_match(markers["y"], errors.sel(T_evol=np.inf, phylogeny="none"))

    [panel] = page.select_options("folding", selection=2, phylogeny="none")
    foldable_fractions = tevol.folding(dataset.sel(selection=2, phylogeny="none")).folders
    for conformation_index, curve_label in enumerate(["planar folds", "3D folds"]):
        assert_plotted_values_match(
            find_renderers(panel, "Scatter", curve_label)[0]["y"],
            foldable_fractions.isel(conformation=conformation_index),
        )

    assert len(page.get_panels("cell")) == 6
    assert len(page.select_options("cell", N_seq=50)) == 2
    assert "does not hold this cell's matrices" in page.get_texts("#cell .warning")[0]
