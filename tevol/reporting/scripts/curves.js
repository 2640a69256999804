// The curves view: plots a metric against any axis. Each other axis is fixed at one value, or
// mapped to colours, split into panels, or reduced to a median. A `cell` is an indexer (see
// grid.js), and a `metric` is a menu entry from `ViewBuilder.add_curves` in views.py.

// Menu values that are not indices or dimension names.
const SPLIT_INTO_PANELS = "each";
const REDUCE_TO_MEDIAN = "median";
const NO_HUE = "none";

const MAX_INITIAL_PANEL_COUNT = 4;
const PANELS_PER_PAGE = 12;
// Each marker is [Bokeh marker name, legend symbol].
const MARKERS = [
  ["circle", "●"],
  ["square", "■"],
  ["triangle", "▲"],
  ["diamond", "◆"],
  ["inverted_triangle", "▼"],
  ["star", "★"],
];

/** Fills `root`. The options come from `ViewBuilder.add_curves` in views.py. */
function initCurvesView(root, options) {
  const {
    dims,
    measures: metrics,
    against: preferredXDim,
    opens_at: initialIndices,
    planar_apart: hasPlanarFolds,
  } = options;
  const hasEstimatorDim = dims.includes("estimator");
  const varyingDims = dims.filter((dim) => dim !== "estimator" && getAxisSize(dim) > 1);
  const controls = createElement("div", { className: "controls" });
  const createOptions = (names) => names.map((name) => [name, name]);
  const metricOptions = metrics.map(({ title }, index) => [index, title]);
  const metricMenu = addMenu(controls, "measure", metricOptions, 0);
  const xDims = varyingDims.length ? varyingDims : ["T_evol"];
  const xDimsByPriority = [preferredXDim, "T_evol", "N_seq", "length", ...xDims];
  const initialXDim = xDimsByPriority.find((dim) => xDims.includes(dim));
  const xMenu = addMenu(controls, "x", createOptions(xDims), initialXDim, "x axis");
  const defaultHue = hasEstimatorDim ? "estimator" : NO_HUE;
  const hueOptions = createOptions([defaultHue, ...varyingDims]);
  const hueMenu = addMenu(controls, "hue", hueOptions, defaultHue, "colour by");
  const initialIndexer = { ...sweep.first_cell, ...initialIndices };
  const axisMenus = addAxisMenus(controls, varyingDims, initialXDim, initialIndexer);
  const checkboxContainer = createElement("div", { className: "controls" });
  const estimatorCheckboxes = (hasEstimatorDim ? axes.estimator.labels : []).map((label) =>
    addCheckbox(checkboxContainer, "estimator", label, true),
  );
  const logCheckbox = addCheckbox(checkboxContainer, "log", "logarithmic y axis", false);
  const legend = createElement("p", { className: "legend" });
  const panelContainer = createElement("div", { className: "panels" });
  const caption = createElement("p", { className: "caption" });

  /**
   * Updates the dependent menus, and returns the settings that the controls select. `fixedIndexer`
   * has one index for each fixed dimension. The other `…Indices` map dimensions to index lists.
   */
  function readSettings() {
    const xDim = xMenu.value;
    if (hueMenu.value === xDim) hueMenu.value = defaultHue;
    for (const option of hueMenu.options) option.disabled = option.value === xDim;
    const hueDim = hueMenu.value;
    const settings = {
      metric: metrics[metricMenu.value],
      xDim,
      fixedIndexer: {},
      panelIndices: {},
      repeatIndices: {},
      hueIndices: {},
      hasPlanarFolds,
    };
    for (const dim of dims) {
      if (axisMenus[dim]) axisMenus[dim].parentNode.hidden = dim === xDim || dim === hueDim;
      if (dim === xDim) continue;
      const menuValue = dim === "estimator" ? SPLIT_INTO_PANELS : (axisMenus[dim]?.value ?? 0);
      const indices = getSortedIndices(dim).filter(
        (index) => dim !== "estimator" || estimatorCheckboxes[index].checked,
      );
      if (dim === hueDim) settings.hueIndices[dim] = indices;
      else if (menuValue === SPLIT_INTO_PANELS) settings.panelIndices[dim] = indices;
      else if (menuValue === REDUCE_TO_MEDIAN) settings.repeatIndices[dim] = indices;
      else settings.fixedIndexer[dim] = Number(menuValue);
    }
    return settings;
  }

  const redraw = serializeDraws(root, async () => {
    const settings = readSettings();
    const panelIndexers = pager.selectPage(listIndexers(settings.panelIndices));
    const curvesByPanel = panelIndexers.map((indexer) =>
      computeCurves({ ...settings.fixedIndexer, ...indexer }, settings),
    );
    const allCurves = curvesByPanel.flat();
    const extent = computeExtent(allCurves);
    logCheckbox.disabled = !(extent.min > 0);
    const isLog = logCheckbox.checked && !logCheckbox.disabled;
    legend.replaceChildren(...createLegendEntries(allCurves));
    caption.textContent = formatCaption(settings, allCurves);
    const createPanel = (curves, panelIndex) => ({
      title: formatIndexer(panelIndexers[panelIndex]),
      plot: plotCurves(curves, settings, computeYRange(extent, settings.metric, isLog), isLog),
      captions: listPanelWarnings(curves),
    });
    await showPanels(panelContainer, curvesByPanel.map(createPanel));
  });
  const pager = new Pager("Panels", PANELS_PER_PAGE, redraw);
  root.append(controls, checkboxContainer, legend, pager.element, panelContainer, caption);
  logCheckbox.checked = metrics[metricMenu.value].is_log;
  root.onchange = ({ target }) => {
    if (target === metricMenu) logCheckbox.checked = metrics[metricMenu.value].is_log;
    if (target === xMenu || target === hueMenu || target.name in axisMenus) pager.startIndex = 0;
    redraw();
  };
  return redraw();
}

/**
 * Appends a menu for each of `dims` to `parent`, and returns the menus by dimension. Initially,
 * repeats are reduced to a median, and other dimensions are split into panels up to
 * MAX_INITIAL_PANEL_COUNT. The remainder, and T_evol and N_seq, are fixed at `initialIndexer`.
 */
function addAxisMenus(parent, dims, xDim, initialIndexer) {
  const menus = {};
  let panelCount = 1;
  for (const dim of dims) {
    const options = [[SPLIT_INTO_PANELS, "a panel for each"], ...getAxisOptions(dim)];
    const canSplit = ![xDim, "T_evol", "N_seq"].includes(dim);
    let initialValue = initialIndexer[dim];
    if (axes[dim].is_repeat) {
      options.unshift([REDUCE_TO_MEDIAN, "median of all"]);
      initialValue = REDUCE_TO_MEDIAN;
    } else if (canSplit && panelCount * getAxisSize(dim) <= MAX_INITIAL_PANEL_COUNT) {
      panelCount *= getAxisSize(dim);
      initialValue = SPLIT_INTO_PANELS;
    }
    menus[dim] = addMenu(parent, dim, options, initialValue);
  }
  return menus;
}

/**
 * Returns a tick for each value of `dim`, in order: its `index`, `label` and `x` position, and
 * `isConnected`, which says whether a line may connect it to its neighbours.
 */
function computeXTicks(dim) {
  const { numbers, labels, is_repeat: isRepeat } = axes[dim];
  const isContinuous = Boolean(numbers) && !isRepeat;
  const finiteValues = (numbers ?? []).filter((value) => value !== null); // null encodes inf
  const maxValue = finiteValues.length ? Math.max(...finiteValues) : 1;
  const infinityX = maxValue + (maxValue - Math.min(maxValue, ...finiteValues) || maxValue) / 4;
  return getSortedIndices(dim).map((index, rank) => ({
    index,
    label: labels[index],
    // Selection includes 0 and spans powers of ten, so neither a linear nor a log scale suits it.
    x: isContinuous && dim !== "selection" ? (numbers[index] ?? infinityX) : rank,
    isConnected: isContinuous && numbers[index] !== null, // the units differ at T_evol = inf
  }));
}

/** Computes the curves of one panel. Each point summarizes the repeats at one x value. */
function computeCurves(panelIndexer, { metric, xDim, repeatIndices, hueIndices, hasPlanarFolds }) {
  const ticks = computeXTicks(xDim);
  const repeatIndexers = listIndexers(repeatIndices);
  const hueIndexers = listIndexers(hueIndices);
  const isCategorical = !axes[xDim].numbers || axes[xDim].is_repeat;
  const curves = [];
  for (const [rank, hueIndexer] of hueIndexers.entries()) {
    // On a categorical axis, the curves are offset horizontally so that they do not overlap.
    const hueOffset = isCategorical ? 0.5 * ((rank + 0.5) / hueIndexers.length - 0.5) : 0;
    const computePoints = (variableName, stderrName, includesCell, xOffset = hueOffset) =>
      ticks.map((tick) => {
        const cells = repeatIndexers
          .map((repeat) => ({ ...panelIndexer, ...hueIndexer, ...repeat, [xDim]: tick.index }))
          .filter((cell) => getValue("exists", cell) && includesCell(cell));
        const summarizeCells = (name) => summarizeValues(cells.map((cell) => getValue(name, cell)));
        const errorBar = stderrName ? 2 * summarizeCells(stderrName).median : NaN; // half-length
        return { ...tick, x: tick.x + xOffset, cells, errorBar, ...summarizeCells(variableName) };
      });
    const { label: hueLabel, colour, markerIndex } = getStyle(hueIndexer, rank, hueIndexers.length);
    for (const isPlanar of hasPlanarFolds ? [false, true] : [false]) {
      const matchesLattice = (cell) =>
        !hasPlanarFolds || Boolean(getValue("planar", cell)) === isPlanar;
      const points = computePoints(metric.name, metric.stderr, matchesLattice);
      const latticeLabel = hasPlanarFolds ? (isPlanar ? "planar folds" : "3D folds") : "";
      const label = [hueLabel, latticeLabel].filter(Boolean).join(", ");
      const marker = MARKERS[(markerIndex + (isPlanar ? 3 : 0)) % MARKERS.length];
      curves.push({ label, colour, marker, points, dash: isPlanar ? "dotted" : "solid" });
    }
    const isBoundShared = "estimator" in hueIndexer; // all estimators have the same bound
    if (metric.bound && (rank === 0 || !isBoundShared)) {
      curves.push({
        label: isBoundShared ? "bound" : `bound, ${hueLabel}`,
        colour: isBoundShared ? NEAR_BLACK : colour,
        marker: ["dash", "╌"],
        dash: "dashed",
        points: computePoints(metric.bound, null, () => true, isBoundShared ? 0 : hueOffset),
        isBound: true,
      });
    }
  }
  return curves.filter(({ points }) => points.some(({ cells }) => cells.length));
}

/** Returns the label, colour and marker index of `hueIndexer`, number `rank` of `hueCount`. */
function getStyle(hueIndexer, rank, hueCount) {
  if ("estimator" in hueIndexer) {
    const index = hueIndexer.estimator;
    const colour = sweep.colours.estimators[index];
    return { label: axes.estimator.labels[index], colour, markerIndex: index };
  }
  const { distinct, ordered } = sweep.colours;
  const colour =
    hueCount <= distinct.length ? distinct[rank] : samplePalette(ordered, rank / (hueCount - 1));
  return { label: formatIndexer(hueIndexer), colour, markerIndex: rank };
}

/** Summarizes all the finite y values of `curves`, including their bands and error bars. */
function computeExtent(curves) {
  const listYValues = ({ min, max, median, errorBar }) => {
    return [min, max, median, median - errorBar, median + errorBar];
  };
  const yValues = curves.flatMap(({ points }) => points.flatMap(listYValues));
  return summarizeValues(yValues.filter(Number.isFinite));
}

/** Computes the y range that all visible panels share, from their extent and the metric. */
function computeYRange({ min, max, count }, { includes: requiredValues }, isLog) {
  if (isLog) return [min / 1.3, max * 1.3];
  if (!count) return [0, 1];
  const [lower, upper] = [Math.min(min, ...requiredValues), Math.max(max, ...requiredValues)];
  const margin = 0.06 * (upper - lower || Math.abs(upper) || 1);
  return [lower - margin, upper + margin];
}

/** Splits `points` into connected segments, at each missing or unconnected point. */
function splitIntoSegments(points) {
  const segments = [[]];
  for (const point of points) {
    if (!Number.isFinite(point.median)) segments.push([]);
    else if (point.isConnected) segments.at(-1).push(point);
    else segments.push([point], []);
  }
  return segments.filter((segment) => segment.length);
}

/** Returns the unmet assumptions of the estimator of `cell`, joined with " and ", or "". */
const getUnmetAssumption = (cell) =>
  "estimator" in cell ? getValue("unmet_assumption", cell) : "";

const isUnequilibrated = (cell) => getValue("done", cell) && !getValue("equilibrated", cell);

/** Creates the Bokeh plot of one panel. */
function plotCurves(curves, { metric, xDim }, yRange, isLog) {
  const ticks = computeXTicks(xDim);
  const [minX, maxX] = [ticks[0].x, ticks.at(-1).x];
  const margin = ticks[0].isConnected ? 0.06 * (maxX - minX) || 1 : 0.5;
  const plot = createPlot(xDim === "selection" ? "selection (evenly spaced)" : xDim, metric.label, {
    x_range: xDim === "N_seq" ? [minX / 1.5, maxX * 1.5] : [minX - margin, maxX + margin],
    x_axis_type: xDim === "N_seq" ? "log" : "linear",
    y_axis_type: isLog ? "log" : "linear",
    y_range: yRange,
  });
  const truncateLabel = (label) => (label.length > 18 ? `…${label.slice(-17)}` : label);
  const [xAxis] = plot.below;
  setTicks(xAxis, ticks.map((tick) => tick.x), ticks.map((tick) => truncateLabel(tick.label)));
  xAxis.major_label_policy = new Bokeh.NoOverlap();
  if (!axes[xDim].numbers && ticks.length > 2) xAxis.major_label_orientation = Math.PI / 4;
  if (isLog) setLogTicks(plot.left[0], yRange);
  for (const grid of plot.center) grid.ticker = (grid.dimension ? plot.left[0] : xAxis).ticker;
  const renderers = curves.map((curve) => drawCurve(plot, curve, metric, xDim)).filter(Boolean);
  if (metric.marks_failures) renderers.push(drawUnequilibratedCells(plot, curves, metric));
  addTooltips(plot, renderers);
  plot.add_tools(new Bokeh.TapTool({ renderers: renderers.filter(Boolean) }));
  return plot;
}

/** Draws a curve's lines, bands, error bars and markers. Returns the markers' renderer, or null. */
function drawCurve(plot, { points, label, colour, marker, dash, isBound }, metric, xDim) {
  const finitePoints = points.filter(({ median }) => Number.isFinite(median));
  const createVerticalBar = (x, y0, y1) => ({ x0: x, x1: x, y0, y1 });
  for (const segment of splitIntoSegments(points)) {
    const line = segment.map(({ x, median }) => ({ x, y: median }));
    const lineStyle = { color: colour, line_dash: dash, line_width: 2 };
    if (line.length > 1) addMarks(plot, "line", line, lineStyle);
    if (isBound || !segment.some(({ count }) => count > 1)) continue;
    const bandStyle = { color: colour, alpha: 0.2 };
    if (segment.length > 1) {
      const band = segment.map(({ x, min, max }) => ({ x, y1: min, y2: max }));
      addMarks(plot, "varea", band, bandStyle);
    } else {
      const { x, min, max } = segment[0];
      addMarks(plot, "segment", [createVerticalBar(x, min, max)], { ...bandStyle, line_width: 10 });
    }
  }
  const errorBars = finitePoints
    .filter(({ errorBar }) => errorBar > 0)
    .map(({ x, median, errorBar }) => createVerticalBar(x, median - errorBar, median + errorBar));
  addMarks(plot, "segment", errorBars, { color: colour, line_width: 1.5 });

  const createMark = ({ x, median, min, max, errorBar, count, cells, label: xLabel }) => {
    const quantity = isBound ? "bound" : metric.label;
    const tooltipLines = [label, `${xDim} = ${xLabel}`, `${quantity} = ${formatNumber(median)}`];
    if (errorBar > 0) tooltipLines.push(`two standard errors: ${formatNumber(errorBar)}`);
    if (cells.length > 1) {
      tooltipLines.push(`median of ${count} of ${cells.length} cells`);
      tooltipLines.push(`range: ${formatNumber(min)} to ${formatNumber(max)}`);
    }
    const fill_color = !isBound && cells.some(getUnmetAssumption) ? "white" : colour;
    return { x, y: median, fill_color, tip: tooltipLines.filter(Boolean).join("\n") };
  };
  const markerStyle = { marker: marker[0], size: 8, line_color: colour, line_width: 1.5 };
  const renderer = addMarks(plot, "scatter", finitePoints.map(createMark), markerStyle);
  const hasValue = (cell) => !Number.isNaN(getValue(metric.name, cell));
  const targetCells = finitePoints.map(({ cells }) => cells.find(hasValue) ?? cells[0]);
  return linkMarksToCells(renderer, label, targetCells);
}

/** Draws a cross for each unequilibrated cell, which a median would hide. Returns the renderer. */
function drawUnequilibratedCells(plot, curves, metric) {
  const failures = curves.flatMap(({ points }) =>
    points.flatMap(({ x, cells }) => cells.filter(isUnequilibrated).map((cell) => ({ x, cell }))),
  );
  const crosses = failures.map(({ x, cell }) => {
    return { x, y: getValue(metric.name, cell), tip: formatIndexer(cell) };
  });
  const style = { marker: "x", size: 13, line_color: NEAR_BLACK, line_width: 2 };
  const renderer = addMarks(plot, "scatter", crosses, style);
  return linkMarksToCells(renderer, "not equilibrated", failures.map(({ cell }) => cell));
}

/** Sets the `name` of `renderer`, makes a click on mark i open `cells[i]`, and returns it. */
function linkMarksToCells(renderer, name, cells) {
  if (!renderer) return null;
  renderer.name = name;
  const { selected } = renderer.data_source;
  selected.properties.indices.change.connect(() => {
    if (!selected.indices.length) return;
    document.dispatchEvent(new CustomEvent("opencell", { detail: cells[selected.indices[0]] }));
    selected.indices = [];
  });
  return renderer;
}

/** Creates an element for each distinct label of `curves`, with the non-empty bounds last. */
function createLegendEntries(curves) {
  const labelledCurves = curves.filter(({ label, isBound, points }) => {
    return label && (!isBound || points.some(({ count }) => count));
  });
  labelledCurves.sort((a, b) => Boolean(a.isBound) - Boolean(b.isBound));
  const curveByLabel = new Map(labelledCurves.map((curve) => [curve.label, curve]));
  return [...curveByLabel.values()].map((curve) => {
    const symbol = createElement("b", { style: `color: ${curve.colour}` }, curve.marker[1]);
    return createElement("span", {}, symbol, curve.label);
  });
}

/** Formats the view's caption, which explains the metric, the fixed axes, bands and error bars. */
function formatCaption({ metric, fixedIndexer, repeatIndices }, curves) {
  const sentences = [metric.meaning];
  const fixedLabels = formatIndexer(fixedIndexer);
  if (fixedLabels) sentences.push(`At ${fixedLabels}.`);
  const repeatNames = Object.keys(repeatIndices).map((dim) => `${dim}s`).join(" and ");
  if (repeatNames) {
    sentences.push(`A point is the median over the ${repeatNames}, and a band is their range.`);
  }
  if (curves.some(({ points }) => points.some(({ errorBar }) => errorBar > 0))) {
    const article = repeatNames ? "a typical" : "the";
    sentences.push(`Bars reach two standard errors of ${article} cell each way.`);
  }
  if (metric.marks_failures) sentences.push("A cross is a cell that is not equilibrated.");
  return [...sentences, "Click a point to open a cell."].join(" ");
}

/** Returns sentences about a panel's missing values and unmet assumptions. */
function listPanelWarnings(curves) {
  const points = curves.filter(({ isBound }) => !isBound).flatMap((curve) => curve.points);
  const cells = points.flatMap((point) => point.cells);
  // A cell occurs once for each estimator and N_seq, which `done` does not depend on.
  const countDistinctCells = (indexers) =>
    new Set(indexers.map((cell) => getFlatIndex(sweep.variables.done, cell))).size;
  const warnings = [];
  if (!points.some(({ count }) => count)) warnings.push("No values here.");
  const countByProblem = {
    "Cells not finished": countDistinctCells(cells.filter((cell) => !getValue("done", cell))),
    "Cells not equilibrated": countDistinctCells(cells.filter(isUnequilibrated)),
    "Infinite values, not drawn": points.filter(({ max }) => max === Infinity).length,
  };
  for (const [problem, count] of Object.entries(countByProblem)) {
    if (count) warnings.push(`${problem}: ${count}.`);
  }
  const assumptions = listUnmetAssumptions(cells);
  if (assumptions.length) {
    warnings.push(`Hollow where an assumption fails: ${assumptions.join("; ")}.`);
  }
  return warnings;
}

/** Returns each assumption that is unmet in any of `cells`, with the estimators that make it. */
function listUnmetAssumptions(cells) {
  const estimatorsByAssumption = new Map();
  for (const cell of cells.filter(getUnmetAssumption)) {
    for (const assumption of getUnmetAssumption(cell).split(" and ")) {
      if (!estimatorsByAssumption.has(assumption)) {
        estimatorsByAssumption.set(assumption, new Set());
      }
      estimatorsByAssumption.get(assumption).add(axes.estimator.labels[cell.estimator]);
    }
  }
  return [...estimatorsByAssumption].map(([assumption, names]) => {
    const isEveryEstimator = names.size > 1 && names.size === getAxisSize("estimator");
    return `${assumption} (${isEveryEstimator ? "every estimator" : [...names].join(", ")})`;
  });
}
