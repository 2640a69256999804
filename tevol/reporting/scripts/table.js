// The table view: filters, sorts and paginates the table that follows the view's element.
// All of the table's rows are already in the HTML.

const ROWS_PER_PAGE = 100;

function initTableView(root) {
  const [headerRow, ...rows] = root.nextElementSibling.querySelector("table").rows;
  const tableBody = headerRow.parentNode;
  const getCellText = (row, columnIndex) => row.cells[columnIndex].textContent;
  const controls = createElement("div", { className: "controls" });
  const filters = [];
  let sortedRows = rows;

  function redraw() {
    const activeFilters = filters.filter(({ menu }) => menu.selectedIndex > 0);
    const matchesFilters = (row) =>
      activeFilters.every(({ menu, columnIndex }) => getCellText(row, columnIndex) === menu.value);
    tableBody.replaceChildren(headerRow, ...pager.selectPage(sortedRows.filter(matchesFilters)));
  }

  /** Sorts by the column of `headerCell`: descending if it is ascending, and else ascending. */
  function sortByColumn(headerCell) {
    const sign = headerCell.ariaSort === "ascending" ? -1 : 1;
    for (const cell of headerRow.cells) cell.ariaSort = null;
    headerCell.ariaSort = sign > 0 ? "ascending" : "descending";
    const isText = headerCell.textContent in axes && !axes[headerCell.textContent].numbers;
    const parseKey = (text) => (isText ? text : parseFloat(text.replace(/^inf/, "Infinity")));
    const keyedRows = rows.map((row) => [parseKey(getCellText(row, headerCell.cellIndex)), row]);
    const compareNaNLast = (a, b) => Number.isNaN(a) - Number.isNaN(b);
    keyedRows.sort(([a], [b]) => compareNaNLast(a, b) || sign * ((a > b) - (a < b)));
    sortedRows = keyedRows.map(([, row]) => row);
    pager.startIndex = 0;
    redraw();
  }

  for (const [columnIndex, headerCell] of [...headerRow.cells].entries()) {
    const name = headerCell.textContent;
    const sortButton = createElement("button", { onclick: () => sortByColumn(headerCell) }, name);
    headerCell.replaceChildren(sortButton);
    if (!(name in axes) || getAxisSize(name) === 1) continue;
    const labels = new Set(rows.map((row) => getCellText(row, columnIndex)));
    const options = [...labels].map((label) => [label, label]);
    filters.push({ columnIndex, menu: addMenu(controls, name, [["", "all"], ...options], "") });
  }
  const pager = new Pager("Rows", ROWS_PER_PAGE, redraw);
  controls.onchange = () => {
    pager.startIndex = 0;
    redraw();
  };
  root.append(controls, pager.element);
  redraw();
  root.ariaBusy = "false";
}
