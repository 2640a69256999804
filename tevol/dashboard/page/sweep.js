// The client-side state of one sweep: its axes, and one typed array per field, indexed by cell.

import { formatInteger } from "./elements.js";

// In the order of the Python enum `State`. States differ in lightness and symbol as well as in hue.
export const STATES = [
  { key: "hole", name: "no such conformation", fillColor: "#ffffff" },
  { key: "done", name: "done", fillColor: "#8cc6ec" },
  { key: "waiting", name: "waiting", fillColor: "#ebedef" },
  { key: "running", name: "running", fillColor: "#0065a3", symbol: "+", textColor: "#ffffff" },
  { key: "unequilibrated", name: "not equilibrated", fillColor: "#e07800", symbol: "?", textColor: "#000000" },
  { key: "failed", name: "failed", fillColor: "#000000", symbol: "×", textColor: "#ffffff" },
];
export const [NO_CONFORMATION, DONE, WAITING, RUNNING, UNEQUILIBRATED, FAILED] = STATES.keys();

// Indexed by the values of the Python enum `Recovery`.
export const UNMEASURED_REASONS = [
  "finished in an earlier run",
  "",
  "skipped, to keep the run fast",
  "not equilibrated",
  "the estimator did not converge",
  "the live estimate failed",
];
export const [UNKNOWN, MEASURED] = UNMEASURED_REASONS.keys();
export const UNDEFINED_METRIC_REASON = "too few pairs were observed, or the matrix is constant";

// Must match the dtype of the cell records that the scheduler serves. Each metric adds a float32 field.
const BASE_FIELD_TYPES = {
  state: Uint8Array, cause: Uint32Array, recovery: Uint8Array, exact: Uint8Array, rhat: Float32Array, ess: Float32Array,
};

function decodeBase64Array(text, ArrayType) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return new ArrayType(bytes.buffer);
}

export function formatMetric(metric, value) {
  if (!Number.isFinite(value)) return `undefined: ${UNDEFINED_METRIC_REASON}`;
  return metric === "unseen" ? `${value} of 210 pairs` : value.toPrecision(4);
}

export class Sweep {
  // `grid` is the parsed response of grid.json. Its keys become properties.
  constructor(runId, grid) {
    Object.assign(this, grid, { runId, version: 0, causes: {} });
    let stride = this.size;
    for (const axis of this.axes) {
      axis.size = axis.labels.length;
      stride /= axis.size;
      axis.stride = stride;
    }
    this.varyingAxes = this.axes.filter(axis => axis.size > 1);
    this.metricNames = Object.keys(this.metric_captions);
    this.fieldTypes = { ...BASE_FIELD_TYPES };
    for (const name of this.metricNames) this.fieldTypes[name] = Float32Array;
    for (const [name, ArrayType] of Object.entries(this.fieldTypes)) this[name] = new ArrayType(this.size);
    this.state.fill(WAITING);
  }

  applyChanges({ version, causes, cells }) {
    const cellIndices = decodeBase64Array(cells.index, Uint32Array);
    for (const [name, ArrayType] of Object.entries(this.fieldTypes)) {
      const changedValues = decodeBase64Array(cells[name], ArrayType);
      const field = this[name];
      for (let index = 0; index < cellIndices.length; index++) field[cellIndices[index]] = changedValues[index];
    }
    Object.assign(this.causes, causes);
    this.version = version;
  }

  getAxis(name) {
    return this.axes.find(axis => axis.name === name);
  }

  // Returns the index along `axis` of the cell whose flat index is `cell`.
  getAxisIndex(axis, cell) {
    return Math.floor(cell / axis.stride) % axis.size;
  }

  // Returns the tooltip row [name, label] of `axis` for `cell`.
  describeAxis(axis, cell) {
    return [axis.name, axis.labels[this.getAxisIndex(axis, cell)]];
  }

  isFinished(cell) {
    return this.state[cell] === DONE || this.state[cell] === UNEQUILIBRATED;
  }

  // Returns the estimator's assumptions that do not hold in `cell`.
  getUnmetAssumptions(cell) {
    return [...this.unmet, ...this.axes.map(axis => axis.unmet?.[this.getAxisIndex(axis, cell)])].filter(Boolean);
  }

  describeEstimator(cell) {
    const estimator = this.estimators[this.getAxisIndex(this.getAxis("composition"), cell)];
    const rows = [["estimator", estimator], ["N_seq", formatInteger(this.N_seq)]];
    const unmetAssumptions = this.getUnmetAssumptions(cell);
    return unmetAssumptions.length ? [...rows, ["but it assumes", unmetAssumptions.join(" and ")]] : rows;
  }

  // Returns the tooltip rows of `cell`, as [name, value] pairs.
  describeCell(cell) {
    const rows = this.axes.map(axis => this.describeAxis(axis, cell));
    const lengthIndex = this.getAxisIndex(this.getAxis("length"), cell);
    const conformationIndex = this.getAxisIndex(this.getAxis("conformation"), cell);
    const fileName = this.files?.[lengthIndex][conformationIndex];
    if (fileName) rows.push(["file", fileName]);
    const state = this.state[cell];
    rows.push(["state", STATES[state].name]);
    if (state === FAILED) rows.push(["reason", this.causes[this.cause[cell]]]);
    if (!this.isFinished(cell)) return rows;

    rows.push(["equilibrated", state === DONE ? "yes" : "no"]);
    const recovery = this.recovery[cell];
    if (recovery !== UNKNOWN) {
      const rhat = this.rhat[cell];
      const ess = this.ess[cell];
      rows.push(["exact", this.exact[cell] ? "yes" : "no"]);
      rows.push(["rhat", Number.isNaN(rhat) ? "none" : rhat.toFixed(3)]);
      rows.push(["ess", Number.isNaN(ess) ? "none" : formatInteger(ess)]);
    }
    if (recovery !== MEASURED) return [...rows, ["error", `none: ${UNMEASURED_REASONS[recovery]}`]];
    const metricRows = this.metricNames.map(name => [name, formatMetric(name, this[name][cell])]);
    return [...rows, ...metricRows, ...this.describeEstimator(cell)];
  }
}
