"""Test the sweep's page on the Dask dashboard, in Chromium."""

import math
import shutil
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.support import CASES_DIRECTORY, start_command, wait_until, write_spec
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

import tevol
from tevol.dashboard.outcomes import OUTCOME_DTYPE, RecoveryStatus
from tevol.sweep.grid import Grid
from tevol.sweep.publisher import DashboardConnection, RunPublisher
from tevol.sweep.status import CellState, SweepStatus


class DashboardPage:
    """This page object opens the dashboard of `client`, and selects the sweep of `store`.

    Each `selector` is a CSS selector. `width` and all coordinates are in CSS pixels.
    """

    def __init__(self, browser, client, store, width=1280):
        self.browser = browser
        self.set_viewport_width(width)
        browser.get(client.dashboard_link.removesuffix("/status") + "/tevol")
        wait_until(lambda: self.get_texts("#store") != [""], 20)
        if self.get_texts("#store") != [str(store)]:
            self.select_option("#sweep", str(store))
            wait_until(lambda: self.get_texts("#store") == [str(store)], 20)

    def set_viewport_width(self, width):
        device_metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", device_metrics)

    def find_element(self, selector):
        return self.browser.find_element("css selector", selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def get_axis_labels(self, axis):
        """Return the visible row or column labels of `axis` in the grid."""
        return self.get_texts(f"#labels [data-axis={axis}]:is(.row, .column)")

    def get_state_counts(self):
        """Return the entries of the grid's legend, such as "12 done"."""
        return self.get_texts("#states span span")

    def select_option(self, selector, text):
        Select(self.find_element(selector)).select_by_visible_text(text)

    def read_tooltip(self):
        """Return the tooltip's values by name, or an empty dictionary if it is hidden."""
        selector = "#tip:not([hidden])"
        names = self.get_texts(f"{selector} dt")
        values = self.get_texts(f"{selector} dd")
        return dict(zip(names, values, strict=True))

    def press_keys(self, selector, *keys):
        """Send `keys` to an element, and return the tooltip."""
        self.find_element(selector).send_keys(*keys)
        return self.read_tooltip()

    def hover_element(self, selector, x_offset=0, y_offset=0):
        """Move the pointer to an offset from an element's center, and return the tooltip."""
        element = self.find_element(selector)
        actions = ActionChains(self.browser, duration=0)
        actions.move_to_element_with_offset(element, x_offset, y_offset).perform()
        return self.read_tooltip()

    def get_center(self, selector):
        """Return the viewport coordinates of an element's center, with the keys "x" and "y"."""
        script = """const box = arguments[0].getBoundingClientRect();
            return {x: box.left + box.width / 2, y: box.top + box.height / 2}"""
        return self.browser.execute_script(script, self.find_element(selector))

    def tap_point(self, x, y):
        """Touch the viewport at (x, y), and return the tooltip when it is visible."""
        for event_type, touch_points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
            event = {"type": event_type, "touchPoints": touch_points}
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)
        return wait_until(self.read_tooltip, 10)

    def evaluate_plot(self, expression):
        """Evaluate JavaScript with `plot` and `view` bound to Bokeh's model and its view."""
        script = f"""const view = [...Bokeh.index][0];
            if (!view?.is_idle) return null;
            const plot = view.model;
            return [{expression}]"""
        return wait_until(lambda: self.browser.execute_script(script), 20)[0]

    def get_plot_data(self, source_name):
        return self.evaluate_plot(f"plot.document.get_model_by_name('{source_name}').data")

    def get_tick_labels(self):
        axis_view = "view.axis_views.find(axis => axis.model === plot.below[0])"
        ticks = "plot.below[0].ticker.ticks"
        return self.evaluate_plot(f"{axis_view}.compute_labels({ticks}).items.map(box => box.text)")

    def count_markers(self):
        return len(self.get_plot_data("markers")["x"])

    def count_hollow_markers(self):
        return self.get_plot_data("markers")["fill_color"].count("white")

    def hover_marker(self, index):
        """Move the pointer to the plot's marker `index`, and return the tooltip."""
        markers = self.get_plot_data("markers")
        x = self.evaluate_plot(f"view.frame.x_scale.compute({markers['x'][index]})")
        y = self.evaluate_plot(f"view.frame.y_scale.compute({markers['y'][index]})")
        plot_size = self.find_element("#plot").size
        return self.hover_element("#plot", x - plot_size["width"] / 2, y - plot_size["height"] / 2)

    def get_grid_colors(self):
        """Return the distinct pixel colors of the grid's canvas, as CSS rgb() strings."""
        script = """const canvas = document.querySelector("canvas"), colors = new Set();
            const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            for (let k = 0; k < data.length; k += 4) colors.add(data.slice(k, k + 3).join(", "));
            return [...colors].map(color => `rgb(${color})`)"""
        return self.browser.execute_script(script)

    def get_legend_color(self, state):
        script = "return getComputedStyle(arguments[0]).backgroundColor"
        return self.browser.execute_script(script, self.find_element(f"#states .{state} i"))

    def assert_no_overflow_or_error(self):
        """Assert that the page fits the viewport's width, and shows no error notice."""
        script = "const page = document.documentElement; return page.scrollWidth - page.clientWidth"
        assert self.browser.execute_script(script) == 0
        assert self.get_texts("#notice") == [""]


class FakeSweep:
    """This publishes synthetic results for a grid of `axes` that would take minutes to sample."""

    def __init__(self, client, store, **axes):
        self.grid = Grid(tevol.Spec(grid=axes))
        self.states = np.full(self.grid.shape, CellState.waiting, np.uint8)
        labels = {dim: self.grid.labels[dim] for dim in self.grid.sizes}
        self.status = SweepStatus(
            labels, self.states, failure_causes={}, sequence_count=1, stored_sequence_count=0
        )
        self.outcomes = np.zeros(self.grid.shape, OUTCOME_DTYPE)
        self._publisher = RunPublisher(DashboardConnection(client, print), store, self.grid)

    def finish_cells(self, cell_index, error):
        """Mark the cells at the NumPy index `cell_index` as done, with the metric `error`."""
        self.states[cell_index] = CellState.done
        self.outcomes["recovery"][cell_index] = RecoveryStatus.measured
        self.outcomes["error"][cell_index] = error

    def publish_status(self):
        self._publisher.publish_status(self.status, self.outcomes, "synthetic")


def test_dashboard_shows_cell_states_of_failed_and_resumed_runs(browser, client, tmp_path):
    matrix_name = "<img src=x onerror=alert(1)>.csv"
    shutil.copy(CASES_DIRECTORY / "warm.csv", tmp_path / matrix_name)
    grid = {
        "matrix": [matrix_name, "MJ2"],
        "T_evol": [70, 80],
        "length": 80,
        "replica": [0, 1, 2],
        "N_seq": 500_000,
    }
    spec = write_spec(tmp_path / "spec.toml", **grid)
    store = tmp_path / "<b>a.zarr"
    last_chunk_path = store / "rhat" / "c.1.1.0.0.0.2"

    with start_command("run", spec, store, "--scheduler", client.scheduler.address) as process:
        next(line for line in process.stderr if "Dashboard" in line)
        last_chunk_path.mkdir()  # the last cell then fails to write this chunk
        page = DashboardPage(browser, client, store)
        wait_until(lambda: page.get_legend_color("running") in page.get_grid_colors())
        wait_until(lambda: "sequences a second" in page.get_texts("#pace")[0])
        process.communicate()
    wait_until(lambda: {"11 done", "1 failed"} <= set(page.get_state_counts()))
    assert page.get_axis_labels("matrix") == [matrix_name, "MJ2"]
    assert page.get_texts("#lines > span") == [matrix_name, "MJ2"]
    assert page.count_markers() == 4
    assert "matrix=MJ2 T_evol=80" in page.get_texts("li")[0]
    assert page.press_keys("#grid", Keys.UP)["matrix"] == matrix_name
    assert not page.get_texts("img, #store *, #sweep b")  # no label was parsed as HTML
    last_cell_tooltip = page.press_keys("#grid", Keys.DOWN * 12, Keys.RIGHT * 12)
    assert last_cell_tooltip["state"] == "failed"
    assert "Is a directory" in last_cell_tooltip["reason"]

    # The open page switches to the resumed run, which has no metrics for the earlier cells.
    last_chunk_path.rmdir()
    tevol.run(spec, store, client=client)
    wait_until(lambda: "12 done" in page.get_state_counts())
    assert page.get_texts("#caveats p") == ["11 cells excluded: finished in an earlier run."]
    assert page.press_keys("#grid", Keys.UP)["error"] == "none: finished in an earlier run"
    assert float(page.press_keys("#grid", Keys.DOWN * 12, Keys.RIGHT * 12)["error"]) > 0


@pytest.fixture(scope="module")
def expected_metrics(small_store):
    """Return the metrics of `analyze` for `small_store`, with the dashboard's estimator."""
    dataset = tevol.open(small_store)
    result = tevol.analyze(dataset, "neighbors").sel(estimator="neighbors", N_seq=1000)
    return result[["error", "rmsd", "slope", "unseen", "ess"]].compute(scheduler="threads")


@pytest.mark.parametrize("width", [1280, 390])
def test_cell_tooltip_matches_analyze_for_keyboard_mouse_and_touch(
    browser, client, small_store, expected_metrics, width
):
    page = DashboardPage(browser, client, small_store, width)
    dims = ["matrix", "T_evol", "length", "conformation", "replica"]
    assert sorted(page.get_texts("#labels .name")) == sorted(dims)
    assert page.get_axis_labels("T_evol") == ["50", "80", "50", "80"]

    def validate_tooltip(tooltip):
        """Compare `tooltip` with `expected_metrics`, and return its cell's labels along `dims`."""
        labels = {dim: tooltip[dim] if dim == "matrix" else int(tooltip[dim]) for dim in dims}
        expected = expected_metrics.sel(labels).squeeze()
        assert float(tooltip["error"]) == pytest.approx(expected.error.item(), rel=1e-3)
        assert tooltip["ess"] == f"{expected.ess.item():,.0f}"
        assert tooltip["state"] == "done"
        assert tooltip["exact"] == "yes"
        assert tooltip["equilibrated"] == "yes"
        assert tooltip["estimator"] == "neighbors"
        assert tooltip["N_seq"] == "1,000"
        page.assert_no_overflow_or_error()
        return list(labels.values())

    assert validate_tooltip(page.press_keys("#grid", Keys.RIGHT)) == ["gaussian:1", 50, 12, 0, 0]
    assert validate_tooltip(page.press_keys("#grid", Keys.RIGHT)) == ["gaussian:1", 50, 12, 0, 1]
    assert page.press_keys("#grid", Keys.ESCAPE) == {}

    canvas_size = page.find_element("canvas").size
    corner_tooltip = page.hover_element(
        "canvas", canvas_size["width"] // 2 - 4, canvas_size["height"] // 2 - 4
    )
    assert validate_tooltip(corner_tooltip) == ["MJ2", 80, 27, 2, 2]
    assert page.hover_element("h1") == {}

    # The cell at the intersection of a row label and a column label has both of their values.
    y = page.get_center("#labels .row[title=MJ2]")["y"] + 3
    x = page.get_center("#labels [data-axis=replica][title='1']")["x"]
    matrix, *_, replica = validate_tooltip(page.tap_point(x, y))
    assert matrix == "MJ2"
    assert replica == 1


def test_dashboard_plot_matches_analyze_for_each_selected_metric_and_axis(
    browser, client, small_store, expected_metrics
):
    page = DashboardPage(browser, client, small_store)

    def assert_last_point_matches(metric, **labels):
        """Assert that the last point of the last series summarizes `metric` at `labels`."""
        tooltip = page.press_keys("#plot", Keys.DOWN * 3, Keys.RIGHT * 3)
        for dim, label in labels.items():
            assert tooltip[dim] == str(label)
        expected_values = expected_metrics[metric].sel(labels)
        expected_median = expected_values.median().item()
        assert float(tooltip[metric].split()[0]) == pytest.approx(expected_median, rel=1e-3)
        assert page.evaluate_plot("plot.left[0].axis_label") == f"{metric} of neighbors"
        assert page.get_plot_data("markers")["y"][-1] == pytest.approx(expected_median, rel=1e-5)
        quartile_bars = page.get_plot_data("quartiles")
        expected_quartiles = np.quantile(expected_values, [0.25, 0.75])
        assert quartile_bars["y0"][-1] == pytest.approx(expected_quartiles[0], rel=1e-5)
        assert quartile_bars["y1"][-1] == pytest.approx(expected_quartiles[1], rel=1e-5)

    assert_last_point_matches("error", matrix="MJ2", T_evol=80, length=12)
    assert page.read_tooltip()["median of"] == "9 of 9 cells"
    assert page.hover_marker(0)["matrix"] == "gaussian:1"
    page.select_option("[name=length]", "27")
    for metric in ("rmsd", "slope", "unseen", "error"):
        page.select_option("#measure", metric)
        assert_last_point_matches(metric, matrix="MJ2", T_evol=80, length=27)

    page.select_option("#x", "length")
    assert page.get_tick_labels() == ["12", "27"]
    assert_last_point_matches("error", matrix="MJ2", T_evol=50, length=27)

    page.select_option("#hue", "conformation")
    page.select_option("[name=replica]", "1")
    page.select_option("[name=matrix]", "gaussian:1")
    assert page.get_texts("#lines > span") == ["0", "1", "2"]
    assert_last_point_matches(
        "error", matrix="gaussian:1", T_evol=50, length=27, conformation=2, replica=1
    )

    page.select_option("#x", "conformation")  # this is the series axis, so the two axes swap
    assert page.get_texts("#lines > span") == ["12", "27"]
    page.select_option("#hue", "(one line)")
    assert page.count_markers() == 3
    assert page.get_texts("#caveats p") == []


def test_dashboard_plot_flags_unmet_assumptions_and_unequilibrated_cells(
    browser, client, small_store
):
    axes = {"matrix": "MJ2", "T_evol": [50, math.inf], "length": 27, "N_seq": 100}
    axes |= {"composition": ["free", "natural"], "replica": [0, 1], "selection": [0, 10, 1000]}
    sweep = FakeSweep(client, "evolved", **axes, phylogeny=["none", "binary:2048:0.2"])
    sweep.finish_cells(..., error=7)
    first_cell_index = (0,) * 8
    sweep.states[first_cell_index] = CellState.unequilibrated
    sweep.outcomes["recovery"][first_cell_index] = RecoveryStatus.unequilibrated
    sweep.outcomes["rhat"][first_cell_index] = 1.5
    sweep.outcomes["error"][first_cell_index] = 0
    sweep.publish_status()
    page = DashboardPage(browser, client, "evolved")
    assert set(page.get_axis_labels("phylogeny")) == {"none", "binary:2048:0.2"}
    assert set(page.get_axis_labels("selection")) == {"0", "10", "1000"}
    assert page.get_legend_color("unequilibrated") in page.get_grid_colors()

    # The layout reorders the axes to put text labels on the rows. Labels must still match cells.
    y = page.get_center("#labels .row[title='binary:2048:0.2']")["y"]
    x = page.get_center("#labels [data-axis=selection][title='10']")["x"]
    tapped_cell_tooltip = page.tap_point(x, y)
    assert tapped_cell_tooltip["phylogeny"] == "binary:2048:0.2"
    assert tapped_cell_tooltip["selection"] == "10"
    first_cell_tooltip = page.press_keys("#grid", Keys.UP * 9, Keys.LEFT * 9)
    assert first_cell_tooltip["rhat"] == "1.500"
    assert first_cell_tooltip["error"] == "none: not equilibrated"

    point_tooltip = page.press_keys("#plot", Keys.UP)
    assert point_tooltip["error"] == "7.000"
    assert point_tooltip["median of"] == "1 of 2 cells"
    assert page.press_keys("#plot", Keys.DOWN)["estimator"] == "quasichemical"
    assert page.press_keys("#plot", Keys.RIGHT)["but it assumes"] == "a finite T_evol"
    assumption_caveat, estimator_caveat, exclusion_caveat = page.get_texts("#caveats p")
    assert "a finite T_evol" in assumption_caveat
    assert "quasichemical" in estimator_caveat
    assert exclusion_caveat == "1 cell excluded: not equilibrated."

    page.select_option("#x", "selection")
    page.select_option("#hue", "phylogeny")
    assert page.count_markers() == 6
    assert page.count_hollow_markers() == 5
    assert len(page.get_plot_data("dashed")["x0"]) == 4
    assert page.get_plot_data("solid")["x0"] == []
    assert page.evaluate_plot("plot.below[0].axis_label") == "selection (not to scale)"
    assert "no selection on P_nat and unrelated sequences" in page.get_texts("#caveats p")[0]

    page.select_option("#sweep", str(small_store))
    wait_until(lambda: page.get_axis_labels("matrix") == ["gaussian:1", "MJ2"], 20)
    assert page.count_hollow_markers() == 0


def test_tick_labels_are_not_parsed_as_tex_or_html(browser, client):
    sweep = FakeSweep(client, "markup", matrix=["MJ", "MJ2"], T_evol=50, length=27, N_seq=100)
    labels = ["$$x^2$$.csv", "<b>a</b>.csv"]
    sweep.grid.labels["matrix"] = labels
    sweep.finish_cells(..., error=1)
    sweep.publish_status()
    page = DashboardPage(browser, client, "markup")
    assert page.get_tick_labels() == labels
    assert page.hover_marker(1)["matrix"] == labels[1]


@pytest.fixture
def proxy_url(client):
    """Serve the dashboard only under a path prefix, as Dask Gateway does."""
    prefix = "/clusters/example"
    scheduler_url = client.dashboard_link.removesuffix("/status")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class PrefixHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            with opener.open(scheduler_url + self.path.removeprefix(prefix)) as response:
                self.send_response(response.status)
                self.send_header("Content-Type", response.headers["Content-Type"])
                self.end_headers()
                return shutil.copyfileobj(response, self.wfile)

    with ThreadingHTTPServer(("127.0.0.1", 0), PrefixHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{prefix}"
        server.shutdown()


def test_dashboard_plot_loads_and_updates_behind_a_proxy_prefix(browser, client, proxy_url):
    sweep = FakeSweep(client, "proxied", matrix="MJ2", T_evol=[50, 80], length=27, N_seq=100)
    sweep.publish_status()
    page = DashboardPage(browser, SimpleNamespace(dashboard_link=f"{proxy_url}/status"), "proxied")
    assert page.count_markers() == 0
    assert page.find_element("#empty").is_displayed()

    sweep.finish_cells(..., error=3)
    sweep.publish_status()
    wait_until(lambda: page.get_plot_data("markers")["y"] == [3, 3], 20)
    assert not page.find_element("#empty").is_displayed()
    requested_urls = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert f"{proxy_url}/tevol/bokeh.js" in requested_urls
    assert [url for url in requested_urls if not url.startswith(f"{proxy_url}/tevol")] == []
    browser.get("about:blank")  # stops polling before the proxy shuts down


@pytest.mark.parametrize("width", [1280, 390])
def test_grid_of_100_000_cells_shows_single_failure_and_supports_zoom(browser, client, width):
    axes = {"matrix": [f"gaussian:{seed}" for seed in range(10)], "T_evol": [50, 60, 70, 80]}
    axes |= {"length": 27, "conformation": range(25), "replica": range(100), "N_seq": 100}
    sweep = FakeSweep(client, "large", **axes)
    sweep.finish_cells(slice(9), error=np.arange(1, 10).reshape(-1, 1, 1, 1, 1, 1))
    sweep.publish_status()
    page = DashboardPage(browser, client, "large", width)
    assert page.get_legend_color("failed") not in page.get_grid_colors()

    failed_cell_index = (0, 0, 0, 0, 1, 0)
    sweep.states[failed_cell_index] = CellState.failed
    sweep.status.failure_causes[failed_cell_index] = "<i>disk full</i>"
    sweep.publish_status()
    wait_until(lambda: "1 failed" in page.get_state_counts(), 20)
    assert page.get_axis_labels("matrix")[-1] == "gaussian:9"
    assert "Each bin covers" in page.get_texts("#binned")[0]
    canvas_size = page.find_element("canvas").size
    canvas_center = page.get_center("canvas")
    first_bin_tooltip = page.tap_point(
        canvas_center["x"] - canvas_size["width"] / 2 + 1,
        canvas_center["y"] - canvas_size["height"] / 2 + 1,
    )
    assert first_bin_tooltip["reason"] == "<i>disk full</i>"

    page.find_element("#zoom").click()
    assert page.get_axis_labels("replica")[:3] == ["0", "1", "2"]
    assert page.get_texts("#binned") == [""]
    browser.execute_script("document.getElementById('grid').scrollTo(1e6, 1e6)")
    wait_until(lambda: page.get_axis_labels("replica")[-1] == "99", 20)
    zoomed_size = page.find_element("canvas").size
    last_cell_tooltip = page.hover_element(
        "canvas", zoomed_size["width"] // 2 - 6, zoomed_size["height"] // 2 - 6
    )
    assert last_cell_tooltip["matrix"] == "gaussian:9"
    assert last_cell_tooltip["conformation"] == "24"
    assert last_cell_tooltip["replica"] == "99"
    assert last_cell_tooltip["state"] == "waiting"
    page.assert_no_overflow_or_error()

    # The plot shows at most seven series at a time, and a menu selects the remaining ones.
    assert len(page.get_texts("#lines > span")) == 7
    page.select_option("[name=matrix]", "gaussian:7 to gaussian:9")
    assert page.press_keys("#plot", Keys.UP)["error"] == "8.000"


def test_dashboard_shows_final_state_after_scheduler_exits(browser, tmp_path):
    grid = {"matrix": "MJ2", "T_evol": [70, 80], "length": 80, "replica": [0, 1, 2]}
    spec = write_spec(tmp_path / "spec.toml", **grid, N_seq=1_000_000)
    with start_command("run", spec, tmp_path / "a.zarr", "--workers", "1") as process:
        dashboard_url = next(line for line in process.stderr if "Dashboard" in line).split()[-1]
        browser.get(dashboard_url)
        process.communicate()
    wait_until(lambda: "final state" in browser.find_element("id", "notice").text, 20)
    assert "6 done" in browser.find_element("id", "states").text
