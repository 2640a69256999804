// Polls the scheduler once a second, and fetches only the cells that have changed.

import { createElement, formatInteger, getElement, hideTooltip } from "./elements.js";
import { GridView } from "./grid.js";
import { PlotView } from "./plot.js";
import { STATES, Sweep } from "./sweep.js";

const POLL_INTERVAL_MS = 1000;

let sweep, gridView, plotView;
let selectedStore; // while undefined, the page shows the newest run
let renderedStoresJson, renderedSummaryJson;

class ConnectionError extends Error {}

// Returns undefined if the run in `path` has been replaced by a newer one.
async function fetchJson(path) {
  try {
    const response = await fetch(path);
    return response.status === 404 && path !== "tevol.json" ? undefined : await response.json();
  } catch {
    throw new ConnectionError();
  }
}

function createTitledList(title, items) {
  if (!items.length) return [];
  return [createElement("h2", {}, title), createElement("ul", {}, ...items.map(item => createElement("li", {}, item)))];
}

function renderSummary(store, summary) {
  const summaryJson = JSON.stringify([store, summary]);
  if (summaryJson === renderedSummaryJson) return; // rendering again would clear the user's text selection
  renderedSummaryJson = summaryJson;
  getElement("store").textContent = store;
  getElement("pace").textContent = `${summary.progress}; ${summary.pace}.`;
  getElement("reasons").replaceChildren(...summary.reasons.map(reason => createElement("p", {}, `${reason}.`)));
  getElement("states").replaceChildren(...STATES.slice(1).map(({ key, name, fillColor, symbol = "", textColor = "inherit" }) => {
    const swatch = createElement("i", { style: `background: ${fillColor}; color: ${textColor}`, "aria-hidden": true }, symbol);
    return createElement("span", { class: key }, swatch, createElement("span", {}, `${formatInteger(summary.counts[key])} ${name}`));
  }));
  getElement("lists").replaceChildren(
    ...createTitledList("Failed", summary.failed),
    ...createTitledList("Not equilibrated", summary.unequilibrated),
  );
}

function renderStoreMenu(stores, currentStore) {
  const menu = getElement("sweep");
  const storesJson = JSON.stringify(stores);
  if (storesJson !== renderedStoresJson) menu.replaceChildren(...stores.map(name => new Option(name, name)));
  renderedStoresJson = storesJson;
  menu.value = currentStore;
  getElement("sweeps").hidden = stores.length < 2;
}

async function pollScheduler() {
  const summaries = await fetchJson("tevol.json");
  const stores = Object.keys(summaries).sort((a, b) => summaries[b].rank - summaries[a].rank);
  const requestedStore = selectedStore;
  const store = stores.includes(requestedStore) ? requestedStore : stores[0];
  const summary = summaries[store];
  if (!summary) return;

  let nextSweep = sweep;
  if (summary.run !== sweep?.runId) {
    const grid = await fetchJson(`tevol/${summary.run}/grid.json`);
    if (!grid) return;
    nextSweep = new Sweep(summary.run, grid);
  }
  const changes = summary.version > nextSweep.version && (await fetchJson(`tevol/${nextSweep.runId}/since/${nextSweep.version}.json`));
  if (requestedStore !== selectedStore) return;

  const startTime = performance.now();
  if (changes) nextSweep.applyChanges(changes);
  document.querySelector("main").hidden = false;
  renderStoreMenu(stores, store);
  renderSummary(store, summary);
  if (nextSweep !== sweep) {
    hideTooltip();
    gridView = new GridView(nextSweep);
    plotView = new PlotView(nextSweep);
    sweep = nextSweep;
  } else if (changes) {
    gridView.render();
    plotView.render();
  } else return;
  performance.clearMeasures("draw");
  performance.measure("draw", { start: startTime }); // read by benchmarks/dashboard.py
}

function renderError(error) {
  const notice = getElement("notice");
  const counts = renderedSummaryJson && JSON.parse(renderedSummaryJson)[1].counts;
  const isRunFinished = counts && !counts.waiting && !counts.running;
  const isDisconnected = error instanceof ConnectionError;
  notice.style.color = isRunFinished && isDisconnected ? "inherit" : "";
  if (!isDisconnected) notice.textContent = `Failed to render the page: ${error}`;
  else if (isRunFinished) notice.textContent = "The run has ended, and this is its final state.";
  else notice.textContent = "The scheduler is unreachable: the run has ended, or the connection is lost. This page is not being updated.";
}

let skipPollDelay;
getElement("sweep").onchange = ({ target }) => {
  selectedStore = target.value;
  skipPollDelay?.();
};

// A new scroll bar changes the width of the body without a window resize event.
let layoutWidth;
new ResizeObserver(([{ contentRect: { width } }]) => {
  if (width === layoutWidth) return;
  layoutWidth = width;
  requestAnimationFrame(() => {
    gridView?.updateLayout();
    plotView?.render();
  });
}).observe(document.body);

for (;;) {
  try {
    await pollScheduler();
    getElement("notice").textContent = "";
  } catch (error) {
    renderError(error);
  }
  await new Promise(resolve => {
    skipPollDelay = resolve;
    setTimeout(resolve, POLL_INTERVAL_MS);
  });
}
