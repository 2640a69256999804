// The cell view: the metrics, matrices, composition and conformation of one selected cell.
// Arguments named `cell` and `fit` are indexers (see grid.js) that include the estimator.

const AMINO_ACIDS = [...sweep.letters];
// The 210 distinct pairs [i, j] with i <= j, in the same order as in the packed rows.
const PAIRS = AMINO_ACIDS.flatMap((_, i) =>
  createRange(AMINO_ACIDS.length - i).map((offset) => [i, i + offset]),
);
const formatPair = (pairIndex) => PAIRS[pairIndex].map((code) => AMINO_ACIDS[code]).join("-");

/** Fills `root`. The options come from `add_cell_view` in sweep_report.py. */
function initCellView(root, options) {
  const { measures: metricNames, facts: metadataFields, matrices_at: matrixIndexer } = options;
  const controls = createElement("div", { className: "controls" });
  const menus = sweep.axes.map(({ name }) => {
    const menu = addMenu(controls, name, getAxisOptions(name), sweep.first_cell[name]);
    menu.parentNode.hidden = getAxisSize(name) === 1;
    return menu;
  });
  const summary = createElement("div");
  const panelContainer = createElement("div", { className: "panels" });
  root.append(controls, summary, panelContainer);

  const redraw = serializeDraws(root, async () => {
    const cell = Object.fromEntries(menus.map((menu) => [menu.name, Number(menu.value)]));
    summary.replaceChildren(createElement("p", {}, formatIndexer(cell)));
    const addWarning = (text) => summary.append(createElement("p", { className: "warning" }, text));
    const exists = getValue("exists", cell);
    const isDone = getValue("done", cell);
    if (!exists) addWarning("The grid has no such conformation at that length.");
    else if (!isDone) addWarning("This cell is not finished.");
    if (!exists || !isDone) return showPanels(panelContainer, []);
    if (isUnequilibrated(cell)) {
      addWarning("This cell is not equilibrated, so it gives no estimate.");
    }
    summary.append(createMetricsTable(cell, metricNames), createMetadataList(cell, metadataFields));
    const hasMatrices =
      matrixIndexer && Object.entries(matrixIndexer).every(([dim, index]) => cell[dim] === index);
    if (!hasMatrices) {
      addWarning("The page does not hold this cell's matrices; see the note above.");
    }
    const cellPanels = [createCompositionPanel(cell), createConformationPanel(cell)];
    const matrixPanels = hasMatrices ? createMatrixPanels(cell) : [];
    await showPanels(panelContainer, [...matrixPanels, ...cellPanels]);
  });
  controls.onchange = redraw;
  // curves.js dispatches this event when a point is clicked. Its `detail` is an indexer.
  document.addEventListener("opencell", ({ detail }) => {
    for (const menu of menus) menu.value = detail[menu.name] ?? menu.value;
    redraw();
    root.scrollIntoView();
  });
  return redraw();
}

/** Creates a table of the metrics of `cell`, with a row for each estimator. */
function createMetricsTable(cell, metricNames) {
  const rows = axes.estimator.labels.map((label, estimatorIndex) => {
    const fit = { ...cell, estimator: estimatorIndex };
    const values = metricNames.map((name) => formatNumber(getValue(name, fit)));
    return [label, ...values, getValue("status", fit), getUnmetAssumption(fit)];
  });
  return createTable(["estimator", ...metricNames, "status", "unmet assumption"], rows);
}

/** Creates a definition list of the sampler metadata of `cell`, without the NaN values. */
function createMetadataList(cell, metadataFields) {
  const list = createElement("dl");
  for (const { name, label, is_flag: isBoolean } of metadataFields) {
    let value = getValue(name, cell);
    if (Number.isNaN(value)) continue;
    if (isBoolean) value = value ? "yes" : "no";
    const text = typeof value === "string" ? value : formatNumber(value);
    const entry = [createElement("dt", {}, label), createElement("dd", {}, text)];
    list.append(createElement("div", {}, ...entry));
  }
  return list;
}

/** Creates the scatter plot of `fit`, and heat maps of its truth, estimate and residual. */
function createMatrixPanels(fit) {
  const residual = getRow("residual", fit);
  const counts = getRow("counts", fit);
  const hasEstimate = residual.some(Number.isFinite);
  const isCentred =
    hasVariable("centred_truth") && getRow("centred_truth", fit).some(Number.isFinite);
  const truth = getRow(isCentred ? "centred_truth" : "truth", fit);
  const estimate = truth.map((value, pairIndex) => value + residual[pairIndex]);
  const computeColourLimit = (values) =>
    Math.max(...values.filter(Number.isFinite).map(Math.abs), 0) || 1;
  const sharedLimit = computeColourLimit([...truth, ...estimate]);
  const energyLabel = isCentred ? "ε, double-centred" : "ε";
  const estimatorName = axes.estimator.labels[fit.estimator];
  const unobservedCount = counts.filter((count) => count === 0).length;
  const createPanel = (title, values, colourLimit, captions) => {
    return { title, plot: createHeatMap(values, counts, colourLimit), captions };
  };
  const truthPanel = createPanel(`True ${energyLabel}`, truth, sharedLimit, [
    "Blue attracts.",
    `Pairs never seen, marked ×: ${unobservedCount} of ${PAIRS.length}.`,
  ]);
  if (!hasEstimate) {
    const captions = [`Status: ${getValue("status", fit)}.`];
    return [{ title: `No estimate by ${estimatorName}`, captions }, truthPanel];
  }
  return [
    createRecoveryPanel(fit, truth, estimate, counts, energyLabel),
    truthPanel,
    createPanel(`Estimate by ${estimatorName}`, estimate, sharedLimit, [
      "On the truth's colour scale. Grey: no estimate.",
    ]),
    createPanel("Estimate less truth", residual, computeColourLimit(residual), [
      "On a colour scale of its own.",
    ]),
  ];
}

/** Creates the scatter plot of `estimate` against `truth`. The arrays are indexed like PAIRS. */
function createRecoveryPanel(fit, truth, estimate, counts, energyLabel) {
  const stderr = hasVariable("stderr") ? getRow("stderr", fit) : truth.map(() => NaN);
  const color = sweep.colours.estimators[fit.estimator];
  const estimatedIndices = createRange(PAIRS.length).filter((i) => Number.isFinite(estimate[i]));
  const plot = createPlot(`true ${energyLabel}`, `estimated ${energyLabel}`, { height: 300 });
  const { min, max } = summarizeValues(truth);
  const diagonal = [min, max].map((x) => ({ x, y: x }));
  addMarks(plot, "line", diagonal, { color: GREY, line_dash: "dashed" });
  const errorBars = estimatedIndices.filter((i) => stderr[i] > 0).map((i) => {
    const [x, y] = [truth[i], estimate[i]];
    return { x0: x, x1: x, y0: y - 2 * stderr[i], y1: y + 2 * stderr[i] };
  });
  addMarks(plot, "segment", errorBars, { color, alpha: 0.45 });
  const points = estimatedIndices.map((i) => {
    const tooltipLines = [
      formatPair(i),
      `true: ${formatNumber(truth[i])}`,
      `estimate: ${formatNumber(estimate[i])}`,
    ];
    if (stderr[i] > 0) tooltipLines.push(`standard error: ${formatNumber(stderr[i])}`);
    tooltipLines.push(`contacts: ${counts[i]}`);
    return { x: truth[i], y: estimate[i], tip: tooltipLines.join("\n") };
  });
  addTooltips(plot, [addMarks(plot, "scatter", points, { color, size: 5, alpha: 0.8 })]);
  const captions = [
    "The dashed line is perfect recovery.",
    "An estimate is fixed only up to a constant, so it is shifted to the truth's mean.",
    errorBars.length
      ? "Bars reach two standard errors each way."
      : "This estimate has no error bars.",
  ];
  return { title: "Estimate against truth", plot, captions };
}

/**
 * Creates a symmetric 20 x 20 heat map of `values`, on a scale of ±`colourLimit`. A pair whose
 * entry in `counts` is 0 gets a cross. Both arrays are indexed like PAIRS.
 */
function createHeatMap(values, counts, colourLimit) {
  const alphabetSize = AMINO_ACIDS.length;
  const ranges = { x_range: [-0.5, alphabetSize - 0.5], y_range: [alphabetSize - 0.5, -0.5] };
  const plot = createPlot(null, null, { height: 340, ...ranges });
  for (const axis of [plot.below[0], plot.left[0]]) {
    setTicks(axis, createRange(alphabetSize), AMINO_ACIDS);
    axis.setv({ major_tick_line_color: null, axis_line_color: null, major_tick_out: 0 });
  }
  const colourMapper = new Bokeh.LinearColorMapper({
    palette: sweep.colours.diverging,
    nan_color: "#b8bcc0",
    low: -colourLimit,
    high: colourLimit,
  });
  const squares = PAIRS.flatMap(([i, j], pairIndex) => {
    const value = values[pairIndex];
    const tip = `${formatPair(pairIndex)}: ${formatNumber(value)}\ncontacts: ${counts[pairIndex]}`;
    const positions = i === j ? [[i, j]] : [[i, j], [j, i]];
    return positions.map(([x, y]) => ({ x, y, fill_color: value, tip, pairIndex }));
  });
  const style = { width: 1, height: 1, line_color: null, dilate: true };
  style.fill_color = { field: "fill_color", transform: colourMapper };
  const squareMarks = squares.map(({ pairIndex, ...mark }) => mark);
  addTooltips(plot, [addMarks(plot, "rect", squareMarks, style)]);
  const unobservedSquares = squares.filter(({ pairIndex }) => counts[pairIndex] === 0);
  const crosses = unobservedSquares.map(({ x, y }) => ({ x, y }));
  addMarks(plot, "scatter", crosses, { marker: "x", size: 7, line_color: NEAR_BLACK });
  const colourBar = new Bokeh.ColorBar({ color_mapper: colourMapper, height: 10, padding: 4 });
  plot.add_layout(colourBar, "below");
  return plot;
}

/** Creates the bar chart of the amino acid frequencies of `cell`. */
function createCompositionPanel(cell) {
  const frequencies = getRow("letter_shares", cell);
  const y_range = [0, 1.08 * Math.max(...frequencies)];
  const plot = createPlot(null, "share of the residues", { height: 300, y_range });
  setTicks(plot.below[0], createRange(AMINO_ACIDS.length), AMINO_ACIDS);
  const bars = frequencies.map((frequency, code) => ({
    x: code,
    top: frequency,
    tip: `${AMINO_ACIDS[code]}: ${frequency.toFixed(4)}`,
  }));
  const style = { width: 0.8, color: sweep.colours.distinct[0] };
  addTooltips(plot, [addMarks(plot, "vbar", bars, style)]);
  return { title: "Composition", plot, captions: [sweep.composition_note] };
}

/** Creates an orthographic projection of the chain of `cell`, with its contacts. */
function createConformationPanel(cell) {
  const splitRow = (row, width) =>
    createRange(row.length / width).map((i) => row.slice(i * width, (i + 1) * width));
  // Rows are padded to the longest chain: coordinates with NaN, and contacts with negative sites.
  const coordinates = splitRow(getRow("xyz", cell), 3).filter(([x]) => Number.isFinite(x));
  const contacts = splitRow(getRow("contacts", cell), 2).filter(([i]) => i >= 0);
  const [yaw, pitch] = [0.38, 0.28]; // in radians, chosen so that no lattice site hides another
  const sites = coordinates.map(([x, y, z], siteIndex) => ({
    x: x * Math.cos(yaw) + z * Math.sin(yaw),
    y: y * Math.cos(pitch) + (z * Math.cos(yaw) - x * Math.sin(yaw)) * Math.sin(pitch),
    fill_color: samplePalette(sweep.colours.ordered, siteIndex / (coordinates.length - 1)),
    tip: `site ${siteIndex}`,
  }));
  const createSegment = (start, end) => ({ x0: start.x, y0: start.y, x1: end.x, y1: end.y });
  const plot = createPlot(null, null, { height: 300, match_aspect: true });
  for (const guide of [...plot.below, ...plot.left, ...plot.center]) guide.visible = false;
  const contactSegments = contacts.map(([i, j]) => createSegment(sites[i], sites[j]));
  addMarks(plot, "segment", contactSegments, { color: GREY, line_dash: "dotted" });
  const bonds = sites.slice(1).map((site, previousIndex) => ({
    ...createSegment(sites[previousIndex], site),
    line_color: site.fill_color,
  }));
  addMarks(plot, "segment", bonds, { line_width: 3 });
  addTooltips(plot, [addMarks(plot, "scatter", sites, { size: 8, line_color: null })]);
  const captions = [
    `The chain runs from purple to green. Its ${contacts.length} contacts are dotted.`,
  ];
  return { title: `Conformation ${getValue("conformation_name", cell)}`, plot, captions };
}
