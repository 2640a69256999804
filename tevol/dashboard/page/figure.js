// The BokehJS figure of the plot. It is created once, and each update replaces its data.

import { measureTextWidth } from "./elements.js";

// The Okabe-Ito palette without yellow. `symbol` represents `marker` in the HTML legend.
export const SERIES_STYLES = [
  { color: "#0072b2", marker: "circle", symbol: "●" },
  { color: "#d55e00", marker: "square", symbol: "■" },
  { color: "#009e73", marker: "triangle", symbol: "▲" },
  { color: "#cc79a7", marker: "diamond", symbol: "◆" },
  { color: "#e69f00", marker: "inverted_triangle", symbol: "▼" },
  { color: "#56b4e9", marker: "plus", symbol: "✚" },
  { color: "#000000", marker: "star", symbol: "★" },
];
const TEXT_COLOR = "#1c2024";
const HORIZONTAL_BORDERS = { min_border_left: 60, min_border_right: 14 };
const MIN_TICK_LABEL_WIDTH = 70;

function truncateText(text, maxWidth) {
  const addEllipsis = prefix => (prefix === text ? text : `${prefix}…`);
  let prefix = text.slice(0, 60);
  while (prefix.length > 1 && measureTextWidth(addEllipsis(prefix)) > maxWidth) prefix = prefix.slice(0, -1);
  return addEllipsis(prefix);
}

// Adds a glyph whose properties `columnNames` are read from its data source. Returns a function that
// replaces the data with an array of records.
function addGlyph(plot, glyphType, name, columnNames, style) {
  const toColumns = records => Object.fromEntries(columnNames.map(column => [column, records.map(record => record[column])]));
  const source = new Bokeh.ColumnDataSource({ name, data: toColumns([]) });
  const fields = Object.fromEntries(columnNames.map(column => [column, { field: column }]));
  plot[glyphType]({ ...fields, ...style, source });
  return records => {
    source.data = toColumns(records);
  };
}

export class Figure {
  constructor(container) {
    this.container = container;
    const plot = Bokeh.Plotting.figure({
      sizing_mode: "stretch_both",
      x_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      y_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      tools: [],
      toolbar_location: null,
      outline_line_color: null,
      ...HORIZONTAL_BORDERS,
    });
    this.plot = plot;
    this.xAxis = plot.below[0];
    this.yAxis = plot.left[0];
    for (const axis of [this.xAxis, this.yAxis]) {
      axis.setv({
        axis_label_text_font: "system-ui", axis_label_text_font_style: "bold", axis_label_text_color: TEXT_COLOR,
        major_label_text_font: "system-ui", major_label_text_font_size: "12px", major_label_text_color: TEXT_COLOR,
        minor_tick_line_color: null,
      });
    }
    // Bokeh parses $$...$$ in `major_label_overrides` as TeX, but not the output of a formatter.
    this.xAxis.setv({
      ticker: new Bokeh.FixedTicker(),
      formatter: new Bokeh.CustomJSTickFormatter({ args: { positions: [], labels: [] }, code: "return labels[positions.indexOf(tick)]" }),
      major_label_policy: new Bokeh.NoOverlap({ min_distance: 7 }),
    });
    plot.xgrid.visible = false;
    this.referenceLine = new Bokeh.Span({ dimension: "width", line_color: "#565d64", level: "underlay" });
    plot.add_layout(this.referenceLine);

    const segmentColumns = ["x0", "y0", "x1", "y1", "line_color"];
    this.setSolidSegments = addGlyph(plot, "segment", "solid", segmentColumns, { line_width: 1.75 });
    this.setDashedSegments = addGlyph(plot, "segment", "dashed", segmentColumns, { line_width: 1.75, line_dash: "dashed" });
    this.setQuartileBars = addGlyph(plot, "segment", "quartiles", segmentColumns, {});
    this.setMarkers = addGlyph(plot, "scatter", "markers", ["x", "y", "marker", "line_color", "fill_color"], { size: 9, line_width: 1.5 });
    this.setHighlights = addGlyph(plot, "scatter", "highlights", ["x", "y"], { size: 18, fill_color: null, line_color: TEXT_COLOR, line_width: 2 });
    Bokeh.Plotting.show(plot, container).then(view => {
      this.view = view;
    });
  }

  // Sets one tick at each of `positions`. The axis extends from `start` to `end`.
  setXAxis({ title, start, end, positions, labels, canTruncate }) {
    const frameWidth = this.container.clientWidth - HORIZONTAL_BORDERS.min_border_left - HORIZONTAL_BORDERS.min_border_right;
    const maxLabelWidth = Math.max(frameWidth / labels.length - 8, MIN_TICK_LABEL_WIDTH);
    this.xAxis.formatter.args = { positions, labels: canTruncate ? labels.map(label => truncateText(label, maxLabelWidth)) : labels };
    this.xAxis.ticker.ticks = positions;
    this.xAxis.axis_label = title;
    this.plot.x_range.setv({ start, end });
  }

  // The axis covers 0, `referenceValue` and the quartiles of `points`.
  setYAxis(title, referenceValue, points) {
    const min = Math.min(0, ...points.map(point => point.lowerQuartile));
    const max = Math.max(referenceValue, ...points.map(point => point.upperQuartile));
    const extent = max - min || 1;
    this.plot.y_range.setv({ start: min - 0.04 * extent, end: min + 1.06 * extent });
    this.yAxis.axis_label = title;
    this.referenceLine.location = referenceValue;
  }

  // `series` holds an array of points per line. A point with unmet assumptions gets a hollow marker
  // and dashed segments.
  setSeries(series) {
    const solidSegments = [], dashedSegments = [], quartileBars = [], markers = [];
    series.forEach((points, seriesIndex) => {
      const { color, marker } = SERIES_STYLES[seriesIndex];
      points.forEach(({ x, median, lowerQuartile, upperQuartile, unmetAssumptions }, index) => {
        const isHollow = unmetAssumptions.length > 0;
        markers.push({ x, y: median, marker, line_color: color, fill_color: isHollow ? "white" : color });
        quartileBars.push({ x0: x, y0: lowerQuartile, x1: x, y1: upperQuartile, line_color: color });
        const previous = points[index - 1];
        if (!previous) return;
        const segments = isHollow || previous.unmetAssumptions.length ? dashedSegments : solidSegments;
        segments.push({ x0: previous.x, y0: previous.median, x1: x, y1: median, line_color: color });
      });
    });
    this.setSolidSegments(solidSegments);
    this.setDashedSegments(dashedSegments);
    this.setQuartileBars(quartileBars);
    this.setMarkers(markers);
  }

  // Returns the [x, y] viewport coordinates of each point. Before Bokeh has created the view, all
  // points are at the container's origin.
  toViewportCoordinates(points) {
    const { left, top } = this.container.getBoundingClientRect();
    if (!this.view) return points.map(() => [left, top]);
    const { x_scale, y_scale } = this.view.frame;
    return points.map(point => [left + x_scale.compute(point.x), top + y_scale.compute(point.median)]);
  }
}
