// Plots a recovery metric against one axis, with one series per value of a second axis.

import {
  bindSelectionEvents, clamp, createElement, formatCellCount, formatInteger, getElement,
  hasTooltip, hideTooltip, range, showTooltip,
} from "./elements.js";
import { Figure, SERIES_STYLES } from "./figure.js";
import { MEASURED, NO_CONFORMATION, UNDEFINED_METRIC_REASON, UNMEASURED_REASONS, formatMetric } from "./sweep.js";

const MAX_POINTS_PER_SERIES = 200;
const MAX_MENU_OPTIONS = 1000;
const MAX_POINTER_DISTANCE = 40; // CSS pixels

let figure; // shared by the views of successive sweeps

const parseLabel = label => (label === "inf" ? Infinity : Number(label));

function computeQuantile(sortedValues, probability) {
  const position = probability * (sortedValues.length - 1);
  const lowerIndex = Math.floor(position);
  return sortedValues[lowerIndex] + (position - lowerIndex) * (sortedValues[Math.ceil(position)] - sortedValues[lowerIndex]);
}

// Returns the menu options of `axis`, each with the indices that it selects. An axis with the role
// "fixed" has one option per value, and a median option if the axis affects neither the estimator
// nor its assumptions. An axis with the role "x" or "series" is paginated.
function createAxisOptions(axis, role) {
  const indices = range(axis.size);
  if (role === "fixed") {
    const options = indices.slice(0, MAX_MENU_OPTIONS).map(index => ({ text: axis.labels[index], indices: [index] }));
    return axis.is_repeat || axis.name === "matrix" ? [{ text: "median of all", indices }, ...options] : options;
  }
  if (!axis.is_text) indices.sort((a, b) => parseLabel(axis.labels[a]) - parseLabel(axis.labels[b]));
  const pageSize = role === "x" ? MAX_POINTS_PER_SERIES : SERIES_STYLES.length;
  return range(Math.min(Math.ceil(axis.size / pageSize), MAX_MENU_OPTIONS)).map(page => {
    const pageIndices = indices.slice(page * pageSize, (page + 1) * pageSize);
    const endpoints = [...new Set([pageIndices[0], pageIndices.at(-1)])];
    return { text: endpoints.map(index => axis.labels[index]).join(" to "), indices: pageIndices };
  });
}

// Returns the argument of Figure.setXAxis. The scale is linear if the values are finite numbers,
// unless there are at most 12 and two would nearly coincide. Otherwise they are evenly spaced.
function computeXScale(axis, indices) {
  const labels = indices.map(index => axis.labels[index]);
  const values = labels.map(parseLabel);
  const extent = values.at(-1) - values[0];
  const hasOverlap = labels.length <= 12 && values.some((value, index) => value - values[index - 1] < extent / 30);
  const isNumeric = !axis.is_text && labels.length > 1;
  const ticks = { labels, canTruncate: axis.is_text };
  if (isNumeric && Number.isFinite(extent) && extent > 0 && !hasOverlap) {
    return { ...ticks, title: axis.name, positions: values, start: values[0] - extent / 18, end: values.at(-1) + extent / 18 };
  }
  const title = isNumeric ? `${axis.name} (not to scale)` : axis.name;
  return { ...ticks, title, positions: range(labels.length), start: -0.5, end: labels.length - 0.5 };
}

export class PlotView {
  constructor(sweep) {
    figure ??= new Figure(getElement("figure"));
    this.sweep = sweep;
    this.selection = { seriesIndex: 0, xIndex: 0 };
    this.selectedOptions = new Map(); // by axis and role; retained when the roles change

    const axes = sweep.varyingAxes.length ? sweep.varyingAxes : [sweep.getAxis("T_evol")];
    const createOptions = names => names.map(name => new Option(name));
    const axisNames = axes.map(axis => axis.name);
    getElement("measure").replaceChildren(...createOptions(sweep.metricNames));
    getElement("x").replaceChildren(...createOptions(axisNames));
    getElement("hue").replaceChildren(new Option("(one line)", ""), ...createOptions(axisNames));
    getElement("measure").onchange = () => this.render();
    getElement("x").onchange = ({ target }) => {
      const xAxis = sweep.getAxis(target.value);
      this.setAxes(xAxis, xAxis === this.seriesAxis ? this.xAxis : this.seriesAxis);
    };
    getElement("hue").onchange = ({ target }) => {
      const seriesAxis = sweep.getAxis(target.value);
      if (seriesAxis !== this.xAxis) return this.setAxes(this.xAxis, seriesAxis);
      const otherAxis = this.seriesAxis ?? axes.find(axis => axis !== seriesAxis);
      this.setAxes(otherAxis ?? seriesAxis, otherAxis && seriesAxis);
    };
    bindSelectionEvents(getElement("plot"), this);

    const parameterAxes = axes.filter(axis => !axis.is_repeat);
    const defaultXAxis = parameterAxes.find(axis => !axis.is_text) ?? axes[0];
    this.setAxes(defaultXAxis, parameterAxes.find(axis => axis !== defaultXAxis));
  }

  // `seriesAxis` is undefined for a single series.
  setAxes(xAxis, seriesAxis) {
    Object.assign(this, { xAxis, seriesAxis, visibleIndices: new Map() });
    getElement("x").value = xAxis.name;
    getElement("hue").value = seriesAxis?.name ?? "";
    const controls = [];
    for (const axis of this.sweep.axes) {
      const role = axis === xAxis ? "x" : axis === seriesAxis ? "series" : "fixed";
      const key = `${axis.name} ${role}`;
      const options = createAxisOptions(axis, role);
      const optionIndex = this.selectedOptions.get(key) ?? 0;
      this.visibleIndices.set(axis, options[optionIndex].indices);
      if (axis.size === 1 || options.length === 1) continue;
      const menu = createElement("select", { name: axis.name }, ...options.map(option => new Option(option.text)));
      menu.selectedIndex = optionIndex;
      menu.onchange = () => {
        this.selectedOptions.set(key, menu.selectedIndex);
        this.visibleIndices.set(axis, options[menu.selectedIndex].indices);
        this.render();
      };
      controls.push(createElement("label", {}, `${axis.name} `, menu));
    }
    getElement("held").replaceChildren(...controls);
    this.clearSelection();
    this.render();
  }

  // Returns the points of each series, and the counts of finished cells without a value, indexed
  // like UNMEASURED_REASONS.
  aggregateCells(xPositions) {
    const { sweep, xAxis, seriesAxis, visibleIndices } = this;
    const metricValues = sweep[this.metric];
    const excludedCounts = UNMEASURED_REASONS.map(() => 0);
    let offsets = [0];
    for (const [axis, indices] of visibleIndices) {
      if (axis !== xAxis && axis !== seriesAxis) offsets = offsets.flatMap(offset => indices.map(index => offset + index * axis.stride));
    }
    const seriesOffsets = visibleIndices.get(seriesAxis)?.map(index => index * seriesAxis.stride) ?? [0];
    const series = seriesOffsets.map((seriesOffset, seriesIndex) => visibleIndices.get(xAxis).flatMap((axisIndex, xIndex) => {
      const pointOffset = seriesOffset + axisIndex * xAxis.stride;
      const values = [];
      let cellCount = 0;
      for (const offset of offsets) {
        const cell = pointOffset + offset;
        const recovery = sweep.recovery[cell];
        if (sweep.state[cell] !== NO_CONFORMATION) cellCount++;
        if (recovery === MEASURED && Number.isFinite(metricValues[cell])) values.push(metricValues[cell]);
        else if (sweep.isFinished(cell)) excludedCounts[recovery]++;
      }
      if (!values.length) return [];
      const sortedValues = Float64Array.from(values).sort();
      const [lowerQuartile, median, upperQuartile] = [0.25, 0.5, 0.75].map(probability => computeQuantile(sortedValues, probability));
      const firstCell = pointOffset + offsets[0];
      return [{
        seriesIndex, xIndex, x: xPositions[xIndex], lowerQuartile, median, upperQuartile,
        firstCell, cellCount, measuredCount: values.length, unmetAssumptions: sweep.getUnmetAssumptions(firstCell),
      }];
    }));
    return { series, excludedCounts };
  }

  render() {
    const { sweep } = this;
    this.metric = getElement("measure").value;
    const xScale = computeXScale(this.xAxis, this.visibleIndices.get(this.xAxis));
    const { series, excludedCounts } = this.aggregateCells(xScale.positions);
    this.series = series;
    const points = series.flat();
    const estimators = [...new Set(this.visibleIndices.get(sweep.getAxis("composition")).map(index => sweep.estimators[index]))];

    figure.setXAxis(xScale);
    figure.setYAxis(`${this.metric} of ${estimators.join(" or ")}`, this.metric === "slope" ? 1 : 0, points);
    figure.setSeries(series);
    getElement("empty").hidden = points.length > 0;
    this.renderLegend();
    this.renderCaveats(points, excludedCounts, estimators);
    this.renderCaption(points, estimators);
    if (hasTooltip(this)) this.selectPoint(series[this.selection.seriesIndex]?.find(point => point.xIndex === this.selection.xIndex));
  }

  // The legend is HTML, so that long labels wrap and never cover the data.
  renderLegend() {
    const { seriesAxis } = this;
    if (!seriesAxis) return getElement("lines").replaceChildren();
    const entries = this.visibleIndices.get(seriesAxis).map((axisIndex, seriesIndex) => {
      const { color, symbol } = SERIES_STYLES[seriesIndex];
      const swatch = createElement("i", { style: `color: ${color}`, "data-symbol": symbol, "aria-hidden": true });
      return createElement("span", {}, swatch, seriesAxis.labels[axisIndex]);
    });
    getElement("lines").replaceChildren(createElement("b", {}, seriesAxis.name), ...entries);
  }

  renderCaveats(points, excludedCounts, estimators) {
    const caveats = [];
    const unmetAssumptions = [...new Set(points.flatMap(point => point.unmetAssumptions))];
    if (unmetAssumptions.length) {
      caveats.push(`Hollow points: the estimator assumes ${unmetAssumptions.join(" and ")}, which does not hold there. A poor value may be caused by the estimator, and not by the sweep.`);
    }
    if (estimators.length > 1) {
      caveats.push("A free composition uses neighbors and a fixed one uses quasichemical, so the estimators differ as well as the compositions.");
    }
    excludedCounts.forEach((count, recovery) => {
      if (count) caveats.push(`${formatCellCount(count)} excluded: ${UNMEASURED_REASONS[recovery] || UNDEFINED_METRIC_REASON}.`);
    });
    getElement("caveats").replaceChildren(...caveats.map(caveat => createElement("p", {}, caveat)));
  }

  renderCaption(points, estimators) {
    const sentences = [
      this.sweep.metric_captions[this.metric],
      `The values are from ${estimators.join(" or ")} at N_seq = ${formatInteger(this.sweep.N_seq)}, as tevol analyze computes them.`,
    ];
    if (this.metric !== "unseen") sentences.push("They cover only the observed pairs. This fast estimator is biased; pseudolikelihood is usually more accurate.");
    if (points.some(point => point.cellCount > 1)) sentences.push("A point is the median of the cells measured so far, and its bar is their interquartile range.");
    getElement("caption").textContent = sentences.join(" ");
  }

  // Clears the selection if `point` is undefined.
  selectPoint(point) {
    if (!point) return this.clearSelection();
    const { sweep, metric } = this;
    if (point !== this.selection || !hasTooltip(this)) figure.setHighlights([{ x: point.x, y: point.median }]);
    this.selection = point;
    const rows = sweep.varyingAxes
      .filter(axis => axis === this.xAxis || axis === this.seriesAxis || this.visibleIndices.get(axis).length === 1)
      .map(axis => sweep.describeAxis(axis, point.firstCell));
    rows.push([metric, formatMetric(metric, point.median)]);
    if (point.cellCount > 1) rows.push(["median of", `${formatInteger(point.measuredCount)} of ${formatCellCount(point.cellCount)}`]);
    if (point.measuredCount > 1) rows.push(["quartiles", `${point.lowerQuartile.toPrecision(4)} to ${point.upperQuartile.toPrecision(4)}`]);
    const [[x, y]] = figure.toViewportCoordinates([point]);
    showTooltip(this, [...rows, ...sweep.describeEstimator(point.firstCell)], x, y);
  }

  clearSelection() {
    figure.setHighlights([]);
    hideTooltip(this);
  }

  // Bokeh's HoverTool has no keyboard support, so the plot shares the grid's tooltip.
  selectAtPointer(clientX, clientY) {
    const points = this.series.flat();
    const distances = figure.toViewportCoordinates(points).map(([x, y]) => Math.hypot(x - clientX, y - clientY));
    const minDistance = Math.min(...distances);
    if (minDistance < MAX_POINTER_DISTANCE) this.selectPoint(points[distances.indexOf(minDistance)]);
    else if (hasTooltip(this)) this.clearSelection();
  }

  // `stepX` moves along a series, and `stepY` moves between series.
  moveSelection(stepX, stepY) {
    const stepSize = hasTooltip(this) ? 1 : 0; // the first key press only shows the current selection
    const nonemptySeries = this.series.filter(points => points.length);
    if (!nonemptySeries.length) return;
    const seriesPosition = nonemptySeries.indexOf(this.series[this.selection.seriesIndex]);
    const points = nonemptySeries[clamp(seriesPosition + stepY * stepSize, 0, nonemptySeries.length - 1)];
    const pointIndex = points.findLastIndex(point => point.xIndex <= this.selection.xIndex);
    this.selectPoint(points[clamp(pointIndex + stepX * stepSize, 0, points.length - 1)]);
  }
}
