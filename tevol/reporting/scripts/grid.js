// Decodes and indexes the sweep's axes and arrays, which PackedGrid in views.py embeds as JSON.
// An "indexer" is an object that maps dimension names to indices, such as { T_evol: 2, N_seq: 0 }.
// The scripts in this directory are concatenated into one module, so they share top-level names.

const sweep = JSON.parse(document.getElementById("data").textContent);
const axes = Object.fromEntries(sweep.axes.map((axis) => [axis.name, axis]));
const ARRAY_TYPES = { int16: Int16Array, float32: Float32Array, float64: Float64Array };
const QUANTIZED_NAN = -32768;

/** Decodes `bytes`, which is zlib data in base64, into a typed array of the given `type`. */
async function decompressArray({ type, bytes }) {
  const binaryString = atob(bytes);
  const compressed = new Uint8Array(binaryString.length);
  for (let i = 0; i < binaryString.length; i++) compressed[i] = binaryString.charCodeAt(i);
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ARRAY_TYPES[type](await new Response(stream).arrayBuffer());
}

/** Decompresses every variable in place. This must finish before any value is read. */
async function decompressVariables() {
  for (const variable of Object.values(sweep.variables)) {
    variable.values = await decompressArray(variable.values);
    if (variable.steps) variable.steps = await decompressArray(variable.steps);
  }
}

const hasVariable = (name) => name in sweep.variables;
const getAxisSize = (dim) => axes[dim].labels.length;
const createRange = (length) => Array.from({ length }, (_, index) => index);

/** Returns the row-major index of `indexer` in a variable that has the dimensions `dims`. */
const getFlatIndex = ({ dims }, indexer) =>
  dims.reduce((flatIndex, dim) => flatIndex * getAxisSize(dim) + indexer[dim], 0);

/** Returns the number or string of the variable `name` at `indexer`. */
function getValue(name, indexer) {
  const variable = sweep.variables[name];
  const value = variable.values[getFlatIndex(variable, indexer)];
  return variable.texts ? variable.texts[value] : value;
}

/** Returns the array of the variable `name` at `indexer`, such as one number for each pair. */
function getRow(name, indexer) {
  const variable = sweep.variables[name];
  const { values, width, steps } = variable;
  const rowIndex = getFlatIndex(variable, indexer);
  const row = Array.from(values.subarray(rowIndex * width, (rowIndex + 1) * width));
  if (!steps) return row;
  return row.map((quantized) => (quantized === QUANTIZED_NAN ? NaN : quantized * steps[rowIndex]));
}

/** Returns the indices along `dim`, in ascending order of their labels if those are numbers. */
function getSortedIndices(dim) {
  const { numbers } = axes[dim];
  const getNumber = (index) => numbers[index] ?? Infinity;
  const indices = createRange(getAxisSize(dim));
  return numbers ? indices.sort((a, b) => getNumber(a) - getNumber(b)) : indices;
}

/** Returns an indexer for each element of the Cartesian product of the lists in `indicesByDim`. */
function listIndexers(indicesByDim) {
  let indexers = [{}];
  for (const [dim, indices] of Object.entries(indicesByDim)) {
    indexers = indexers.flatMap((indexer) =>
      indices.map((index) => ({ ...indexer, [dim]: index })),
    );
  }
  return indexers;
}

/** Formats the labels that `indexer` selects, as in "T_evol = 30, length = 27". */
function formatIndexer(indexer) {
  const indexedAxes = sweep.axes.filter(({ name }) => name in indexer);
  return indexedAxes.map(({ name, labels }) => `${name} = ${labels[indexer[name]]}`).join(", ");
}

/** Formats `value` with four significant digits, or as an integer if it is 10,000 or more. */
function formatNumber(value) {
  if (Number.isNaN(value)) return "-";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  return Math.abs(value) >= 1e4 ? value.toFixed(0) : String(Number(value.toPrecision(4)));
}

/** Returns the median, minimum, maximum and count of the `values` that are not NaN. */
function summarizeValues(values) {
  const sorted = Float64Array.from(values.filter((value) => !Number.isNaN(value))).sort();
  const count = sorted.length;
  if (!count) return { median: NaN, min: NaN, max: NaN, count };
  const median = (sorted[(count - 1) >> 1] + sorted[count >> 1]) / 2;
  return { median, min: sorted[0], max: sorted[count - 1], count };
}
