// Renders the cells as a table. Each varying axis labels either the rows or the columns.
// Only the viewport is rendered, so the cost is independent of the scrollable area.

import {
  bindSelectionEvents, clamp, createElement, estimateMaxTextWidth, formatInteger, getElement,
  hasTooltip, hideTooltip, measureTextWidth, range, showTooltip,
} from "./elements.js";
import { NO_CONFORMATION, STATES } from "./sweep.js";

// Sizes in CSS pixels.
const LINE_HEIGHT = 17;
const ROW_HEIGHT = 20;
const MIN_COLUMN_WIDTH = 22;
const MIN_BIN_SIZE = 3;
const LABEL_PADDING = 8;
const SCROLLBAR_SIZE = 16;
const MAX_LABEL_WIDTH = 170;
const MIN_TRUNCATED_LABEL_WIDTH = 44;

const sum = values => values.reduce((total, value) => total + value, 0);
const countCombinations = axes => axes.reduce((count, axis) => count * axis.size, 1);
const measureNameWidth = axis => measureTextWidth(axis.name, 600) + LABEL_PADDING;

// Returns the number of consecutive rows or columns that share one value of `axis`.
const getSpan = (axis, axes) => countCombinations(axes.slice(axes.indexOf(axis) + 1));

// Returns the contribution of each row, or each column, to the flat index of its cells.
function computeOffsets(axes) {
  const offsets = new Uint32Array(countCombinations(axes));
  for (const axis of axes) {
    const span = getSpan(axis, axes);
    for (let index = 0; index < offsets.length; index++) offsets[index] += (Math.floor(index / span) % axis.size) * axis.stride;
  }
  return offsets;
}

// Returns the labels of `axis` in the viewport, subsampled so that each has `minLength` pixels.
// One value spans `valueLength` pixels. Returns none if subsampling would leave fewer than two.
function getVisibleLabels(axis, valueLength, minLength, scrollOffset, viewportLength) {
  const step = Math.ceil(minLength / valueLength - 1e-6);
  const labels = [];
  if (2 * step > axis.size && step > 1) return labels;
  for (let position = Math.floor(scrollOffset / valueLength); position * valueLength < scrollOffset + viewportLength - 1; position++) {
    const index = position % axis.size;
    if (index % step || index + step > axis.size) continue;
    const start = Math.max(position * valueLength - scrollOffset, 0);
    const end = Math.min((position + step) * valueLength - scrollOffset, viewportLength);
    if (end - start >= Math.min(minLength, LINE_HEIGHT) - 2) labels.push({ text: axis.labels[index], start, length: end - start });
  }
  return labels;
}

export class GridView {
  constructor(sweep) {
    this.sweep = sweep;
    this.element = getElement("grid");
    this.canvas = this.element.querySelector("canvas");
    this.selectedCell = 0;
    this.labelWidths = new Map(sweep.varyingAxes.map(axis => [axis, Math.min(estimateMaxTextWidth(axis.labels) + LABEL_PADDING, MAX_LABEL_WIDTH)]));
    getElement("zoom").checked = false;
    getElement("zoom").onchange = () => {
      this.updateLayout();
      this.scrollToCell(this.selectedCell);
    };
    this.element.onscroll = () => {
      this.renderLabels();
      this.render();
    };
    bindSelectionEvents(this.element, this);
    this.clearSelection();
    this.updateLayout();
  }

  // Computes and scores the layout in which the first `rowAxisCount` of `axes` label the rows.
  computeLayout(axes, rowAxisCount, width, height) {
    const rowAxes = axes.slice(0, rowAxisCount);
    const columnAxes = axes.slice(rowAxisCount);
    const preferredWidths = rowAxes.map(axis => Math.max(this.labelWidths.get(axis), measureNameWidth(axis)));
    const limitWidths = limit => preferredWidths.map(preferredWidth => Math.min(preferredWidth, limit));
    let widthLimit = MAX_LABEL_WIDTH; // the longest labels are truncated first
    while (sum(limitWidths(widthLimit)) > 0.6 * width && widthLimit > 20) widthLimit--;
    const rowHeaderWidths = limitWidths(widthLimit);
    const marginLeft = Math.max(sum(rowHeaderWidths), ...columnAxes.map(measureNameWidth));
    const marginTop = LINE_HEIGHT * (columnAxes.length + (rowAxes.length ? 1 : 0));
    const rowCount = countCombinations(rowAxes);
    const columnCount = countCombinations(columnAxes);
    // The minimum column width at which the labels of all column axes fit.
    const labeledColumnWidth = Math.max(MIN_COLUMN_WIDTH, ...columnAxes.map(axis => this.labelWidths.get(axis) / getSpan(axis, columnAxes)));
    const fittedCellSize = {
      x: Math.min((width - marginLeft) / columnCount, Math.max(labeledColumnWidth, 36)),
      y: Math.min((height - marginTop) / rowCount, ROW_HEIGHT + 6),
    };
    const legibility = Math.min(fittedCellSize.x / labeledColumnWidth, fittedCellSize.y / LINE_HEIGHT, 1);
    const untruncatedFraction = (sum(rowHeaderWidths) + 1) / (sum(preferredWidths) + 1);
    const score = legibility * untruncatedFraction ** 2 - 1e-9 * Math.abs(Math.log(rowCount / columnCount));
    return { rowAxes, columnAxes, rowHeaderWidths, marginLeft, marginTop, rowCount, columnCount, labeledColumnWidth, fittedCellSize, legibility, score };
  }

  updateLayout() {
    const width = this.element.offsetWidth;
    const height = clamp(0.7 * innerHeight, 320, 640);
    const { varyingAxes } = this.sweep;
    const textAxesFirst = varyingAxes.toSorted((a, b) => b.is_text - a.is_text);
    const layouts = [varyingAxes, textAxesFirst].flatMap(axes => range(axes.length + 1).map(count => this.computeLayout(axes, count, width, height)));
    Object.assign(this, layouts.reduce((best, layout) => (layout.score > best.score + 1e-12 ? layout : best)));
    this.rowOffsets = computeOffsets(this.rowAxes);
    this.columnOffsets = computeOffsets(this.columnAxes);
    const canZoom = this.legibility < 1;
    const isZoomed = canZoom && getElement("zoom").checked;
    getElement("zooming").hidden = !canZoom;
    this.cellSize = isZoomed ? { x: Math.max(this.labeledColumnWidth, this.fittedCellSize.x), y: ROW_HEIGHT } : this.fittedCellSize;
    this.cellsPerBin = { x: Math.ceil(MIN_BIN_SIZE / this.cellSize.x), y: Math.ceil(MIN_BIN_SIZE / this.cellSize.y) };

    const contentSize = { x: this.marginLeft + this.columnCount * this.cellSize.x, y: this.marginTop + this.rowCount * this.cellSize.y };
    Object.assign(getElement("extent").style, { width: `${contentSize.x}px`, height: `${contentSize.y}px` });
    Object.assign(this.element.style, { maxHeight: `${Math.ceil(height) + SCROLLBAR_SIZE}px`, overflow: isZoomed ? "auto" : "hidden" });
    if (!isZoomed) this.element.scrollTo(0, 0);
    const windowSize = { x: Math.min(contentSize.x, this.element.clientWidth), y: Math.min(contentSize.y, this.element.clientHeight) };
    Object.assign(getElement("window").style, { width: `${windowSize.x}px`, height: `${windowSize.y}px` });
    this.viewportSize = { x: windowSize.x - this.marginLeft, y: windowSize.y - this.marginTop };
    Object.assign(this.canvas.style, {
      left: `${this.marginLeft}px`, top: `${this.marginTop}px`, width: `${this.viewportSize.x}px`, height: `${this.viewportSize.y}px`,
    });
    this.canvas.width = Math.round(this.viewportSize.x * devicePixelRatio);
    this.canvas.height = Math.round(this.viewportSize.y * devicePixelRatio);

    const binCellCount = this.cellsPerBin.x * this.cellsPerBin.y;
    getElement("binned").textContent = binCellCount > 1 ? `Each bin covers ${formatInteger(binCellCount)} cells, and shows their most severe state.` : "";
    this.renderLabels();
    this.render();
  }

  renderLabels() {
    const { scrollLeft, scrollTop } = this.element;
    const { rowAxes, columnAxes, marginLeft, marginTop, cellSize, viewportSize } = this;
    const labelElements = [];
    const addLabel = (axis, className, text, left, top, width, height) => {
      const style = `left: ${left}px; top: ${top}px; width: ${width}px; height: ${height}px`;
      labelElements.push(createElement("span", { class: className, "data-axis": axis.name, title: text, style }, text));
    };
    const formatRange = axis => `${axis.labels[0]} to ${axis.labels.at(-1)}${axis === rowAxes[0] || axis === columnAxes[0] ? "" : ", repeating"}`;

    columnAxes.forEach((axis, level) => {
      const top = level * LINE_HEIGHT;
      const nameWidth = measureNameWidth(axis);
      addLabel(axis, "name", axis.name, marginLeft - nameWidth, top, nameWidth, LINE_HEIGHT);
      const valueWidth = getSpan(axis, columnAxes) * cellSize.x;
      const canTruncate = axis.is_text && valueWidth >= MIN_TRUNCATED_LABEL_WIDTH;
      const minWidth = Math.min(this.labelWidths.get(axis), canTruncate ? valueWidth : Infinity);
      const labels = getVisibleLabels(axis, valueWidth, minWidth, scrollLeft, viewportSize.x);
      for (const { text, start, length } of labels) addLabel(axis, "column", text, marginLeft + start, top, length, LINE_HEIGHT);
      if (!labels.length) addLabel(axis, "range", formatRange(axis), marginLeft, top, viewportSize.x, LINE_HEIGHT - 2);
    });
    let left = marginLeft - sum(this.rowHeaderWidths);
    rowAxes.forEach((axis, level) => {
      const width = this.rowHeaderWidths[level];
      addLabel(axis, "name", axis.name, left, marginTop - LINE_HEIGHT, width, LINE_HEIGHT);
      const labels = getVisibleLabels(axis, getSpan(axis, rowAxes) * cellSize.y, LINE_HEIGHT, scrollTop, viewportSize.y);
      for (const { text, start, length } of labels) addLabel(axis, "row", text, left, marginTop + start, width, length);
      if (!labels.length) addLabel(axis, "range tall", formatRange(axis), left, marginTop, width, viewportSize.y);
      left += width;
    });
    getElement("labels").replaceChildren(...labelElements);
  }

  getCell(row, column) {
    return this.rowOffsets[row] + this.columnOffsets[column];
  }

  getRowAndColumn(cell) {
    return [this.rowAxes, this.columnAxes].map(axes => sum(axes.map(axis => this.sweep.getAxisIndex(axis, cell) * getSpan(axis, axes))));
  }

  // Returns the cell with the highest state code in the bin that starts at (firstRow, firstColumn).
  findMostSevereCell(firstRow, firstColumn) {
    const { state } = this.sweep;
    const endRow = Math.min(firstRow + this.cellsPerBin.y, this.rowCount);
    const endColumn = Math.min(firstColumn + this.cellsPerBin.x, this.columnCount);
    let mostSevereCell = this.getCell(firstRow, firstColumn);
    for (let row = firstRow; row < endRow; row++) {
      for (let column = firstColumn; column < endColumn; column++) {
        const cell = this.getCell(row, column);
        if (state[cell] > state[mostSevereCell]) mostSevereCell = cell;
      }
    }
    return mostSevereCell;
  }

  render() {
    const context = this.canvas.getContext("2d");
    const { scrollLeft, scrollTop } = this.element;
    const { cellSize, cellsPerBin } = this;
    const toCanvasX = column => Math.round((Math.min(column, this.columnCount) * cellSize.x - scrollLeft) * devicePixelRatio);
    const toCanvasY = row => Math.round((Math.min(row, this.rowCount) * cellSize.y - scrollTop) * devicePixelRatio);
    const gap = { x: cellSize.x >= 7 ? 1 : 0, y: cellSize.y >= 7 ? 1 : 0 };
    const hasSymbols = Math.min(cellSize.x, cellSize.y) >= 11;
    const endColumn = Math.min(Math.ceil((scrollLeft + this.viewportSize.x) / cellSize.x), this.columnCount);
    const endRow = Math.min(Math.ceil((scrollTop + this.viewportSize.y) / cellSize.y), this.rowCount);
    context.clearRect(0, 0, this.canvas.width, this.canvas.height);
    Object.assign(context, { font: `bold ${12 * devicePixelRatio}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });

    for (let row = Math.floor(scrollTop / cellSize.y); row < endRow; row += cellsPerBin.y) {
      const getBinState = column => this.sweep.state[this.findMostSevereCell(row, column)];
      const top = toCanvasY(row);
      const bottom = toCanvasY(row + cellsPerBin.y);
      for (let start = Math.floor(scrollLeft / cellSize.x), end; start < endColumn; start = end) {
        const state = getBinState(start);
        end = start + cellsPerBin.x;
        // Adjacent bins with the same state are merged into one fillRect call.
        while (!gap.x && end < endColumn && getBinState(end) === state) end += cellsPerBin.x;
        if (state === NO_CONFORMATION) continue;
        const { fillColor, symbol, textColor } = STATES[state];
        context.fillStyle = fillColor;
        context.fillRect(toCanvasX(start), top, toCanvasX(end) - toCanvasX(start) - gap.x, bottom - top - gap.y);
        if (hasSymbols && symbol) {
          context.fillStyle = textColor;
          context.fillText(symbol, (toCanvasX(start) + toCanvasX(end)) / 2, (top + bottom) / 2);
        }
      }
    }
    if (hasTooltip(this)) this.selectCell(this.selectedCell);
  }

  // Returns the top left corner of `cell` relative to the canvas, in CSS pixels.
  getCellOrigin(cell) {
    const [row, column] = this.getRowAndColumn(cell);
    return { x: column * this.cellSize.x - this.element.scrollLeft, y: row * this.cellSize.y - this.element.scrollTop };
  }

  selectCell(cell) {
    this.selectedCell = cell;
    const { cellSize, viewportSize } = this;
    const { x, y } = this.getCellOrigin(cell);
    if (x < -cellSize.x || x > viewportSize.x || y < -cellSize.y || y > viewportSize.y) return this.clearSelection();
    const bounds = this.canvas.getBoundingClientRect();
    const cursor = getElement("cursor");
    const [width, height] = [cellSize.x, cellSize.y].map(size => `${Math.max(size - 1, MIN_BIN_SIZE)}px`);
    Object.assign(cursor.style, { left: `${this.marginLeft + x}px`, top: `${this.marginTop + y}px`, width, height });
    cursor.hidden = false;
    showTooltip(this, this.sweep.describeCell(cell), bounds.left + x + cellSize.x / 2, bounds.top + y + cellSize.y / 2);
  }

  clearSelection() {
    getElement("cursor").hidden = true;
    hideTooltip(this);
  }

  selectAtPointer(clientX, clientY) {
    const bounds = this.canvas.getBoundingClientRect();
    const x = clientX - bounds.left;
    const y = clientY - bounds.top;
    if (x < 0 || y < 0 || x >= bounds.width || y >= bounds.height) return this.clearSelection();
    const column = Math.min(Math.floor((x + this.element.scrollLeft) / this.cellSize.x), this.columnCount - 1);
    const row = Math.min(Math.floor((y + this.element.scrollTop) / this.cellSize.y), this.rowCount - 1);
    this.selectCell(this.findMostSevereCell(row - (row % this.cellsPerBin.y), column - (column % this.cellsPerBin.x)));
  }

  moveSelection(stepX, stepY) {
    const stepSize = hasTooltip(this) ? 1 : 0; // the first key press only shows the current selection
    const [row, column] = this.getRowAndColumn(this.selectedCell);
    const cell = this.getCell(clamp(row + stepY * stepSize, 0, this.rowCount - 1), clamp(column + stepX * stepSize, 0, this.columnCount - 1));
    this.scrollToCell(cell);
    this.selectCell(cell);
  }

  scrollToCell(cell) {
    const { x, y } = this.getCellOrigin(cell);
    this.element.scrollBy(x - clamp(x, 0, this.viewportSize.x - this.cellSize.x), y - clamp(y, 0, this.viewportSize.y - this.cellSize.y));
  }
}
