// The entry point: initializes each view of the page, in document order.

const VIEW_INITIALIZERS = { curves: initCurvesView, cell: initCellView, table: initTableView };

await decompressVariables();
for (const root of document.querySelectorAll(".view")) {
  const options = sweep.views[root.id];
  await VIEW_INITIALIZERS[options.kind](root, options);
  await new Promise(setTimeout); // yields to the browser, so that it paints the finished view
}
