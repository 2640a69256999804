// Helpers for all the Bokeh plots. Titles and legends are HTML elements outside the plot, so that
// they wrap, never cover the data, and Bokeh cannot parse a user's $$ as a formula.

const NEAR_BLACK = "#1c2024";
const GREY = "#8a9097";

/** Creates a Bokeh figure in the report's style. `options` override the figure's defaults. */
function createPlot(xLabel, yLabel, options = {}) {
  const plot = Bokeh.Plotting.figure({
    height: 280,
    sizing_mode: "stretch_width",
    tools: [],
    toolbar_location: null,
    outline_line_color: null,
    min_border_right: 15,
    ...options,
  });
  plot.below[0].axis_label = xLabel;
  plot.left[0].axis_label = yLabel;
  for (const axis of [plot.below[0], plot.left[0]]) {
    axis.axis_label_text_font_style = "normal";
    axis.minor_tick_line_color = null;
  }
  for (const grid of plot.center) grid.grid_line_color = "#eef0f2";
  return plot;
}

/** Puts the ticks of `axis` at `positions`, with the corresponding strings in `labels`. */
function setTicks(axis, positions, labels) {
  axis.ticker = new Bokeh.FixedTicker({ ticks: positions });
  const code = "return labels[positions.indexOf(tick)]";
  axis.formatter = new Bokeh.CustomJSTickFormatter({ args: { positions, labels }, code });
}

/** Sets the ticks of a logarithmic axis. Bokeh's defaults are too sparse for one or two decades. */
function setLogTicks(axis, [min, max]) {
  const decadeCount = Math.log10(max / min);
  if (decadeCount < 0.7) {
    axis.setv({ ticker: new Bokeh.BasicTicker(), formatter: new Bokeh.BasicTickFormatter() });
    return;
  }
  const minExponent = Math.floor(Math.log10(min));
  const powers = createRange(Math.ceil(decadeCount) + 1).map((i) => 10 ** (minExponent + i));
  const ticks = powers.flatMap((power) =>
    decadeCount > 3 ? [power] : [power, 2 * power, 5 * power],
  );
  setTicks(axis, ticks, ticks.map(formatNumber));
}

/**
 * Draws one Bokeh glyph for each object in `marks`, whose keys are the glyph's properties and an
 * optional tooltip, `tip`. Returns the renderer, or null if `marks` is empty.
 */
function addMarks(plot, glyphName, marks, style = {}) {
  if (!marks.length) return null;
  const names = Object.keys(marks[0]);
  const data = Object.fromEntries(names.map((name) => [name, marks.map((mark) => mark[name])]));
  const fields = names.filter((name) => name !== "tip").map((name) => [name, { field: name }]);
  const source = new Bokeh.ColumnDataSource({ data });
  const renderer = plot[glyphName]({ ...Object.fromEntries(fields), ...style, source });
  renderer.nonselection_glyph = null;
  return renderer;
}

/** Shows the `tip` of the mark under the pointer. Null entries of `renderers` are ignored. */
function addTooltips(plot, renderers) {
  const tooltips = '<div style="max-width: 15rem; white-space: pre-line">@tip</div>';
  plot.add_tools(new Bokeh.HoverTool({ renderers: renderers.filter(Boolean), tooltips }));
}

/** Removes the panels in `parent`, and releases their Bokeh views and documents. */
function clearPlots(parent) {
  parent.style.minHeight = `${parent.offsetHeight}px`; // prevents a layout shift
  for (const { view } of parent.children) {
    if (!view) continue;
    const { document } = view.model;
    view.remove();
    // `>>> 0` turns -1 (not found) into an index past the end, so that nothing is removed.
    Bokeh.documents.splice(Bokeh.documents.indexOf(document) >>> 0, 1);
  }
  parent.replaceChildren();
}

/** Replaces the panels in `parent`. Each has a `title`, and optionally a `plot` and `captions`. */
async function showPanels(parent, panels) {
  clearPlots(parent);
  const figures = panels.map(({ title, captions = [] }) => {
    const heading = createElement("h3", {}, title);
    const caption = createElement("figcaption", {}, captions.join(" "));
    return createElement("figure", {}, heading, createElement("div"), caption);
  });
  parent.append(...figures);
  for (const [index, { plot }] of panels.entries()) {
    if (plot) figures[index].view = await Bokeh.Plotting.show(plot, figures[index].children[1]);
  }
  parent.style.minHeight = "";
}

/** Returns the colour of `palette` at `fraction`, where 0 is the first colour and 1 the last. */
const samplePalette = (palette, fraction) => palette[Math.round(fraction * (palette.length - 1))];
