// Menus, tables and pagination. Labels are inserted as text nodes, so none is parsed as HTML.

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Appends a labelled menu of [value, text] `options` to `parent`, and returns the menu. */
function addMenu(parent, name, options, selectedValue, title = name) {
  const menu = createElement("select", { name });
  for (const [value, text] of options) menu.append(new Option(text, value));
  menu.value = selectedValue;
  parent.append(createElement("label", {}, createElement("span", {}, title), menu));
  return menu;
}

/** Appends a checkbox labelled `text` to `parent`, and returns the checkbox. */
function addCheckbox(parent, name, text, checked) {
  const checkbox = createElement("input", { type: "checkbox", name, checked });
  parent.append(createElement("label", { className: "check" }, checkbox, text));
  return checkbox;
}

/** Returns the [index, label] menu options of the axis `dim`. */
const getAxisOptions = (dim) =>
  getSortedIndices(dim).map((index) => [index, axes[dim].labels[index]]);

/** Creates a scrollable table. `header` and each of `rows` are arrays of strings. */
function createTable(header, rows) {
  const createRow = (cellTag, texts) =>
    createElement("tr", {}, ...texts.map((text) => createElement(cellTag, {}, text)));
  const bodyRows = rows.map((row) => createRow("td", row));
  const table = createElement("table", {}, createRow("th", header), ...bodyRows);
  return createElement("div", { className: "table" }, table);
}

/** Previous and Next buttons that show `pageSize` items at a time, and call `redraw` on a click. */
class Pager {
  constructor(itemLabel, pageSize, redraw) {
    Object.assign(this, { itemLabel, pageSize, startIndex: 0 });
    const createButton = (name, step) => {
      const onclick = () => {
        this.startIndex += step;
        redraw();
      };
      return createElement("button", { name, onclick }, name);
    };
    this.previousButton = createButton("Previous", -pageSize);
    this.nextButton = createButton("Next", pageSize);
    this.rangeLabel = createElement("span");
    const children = [this.previousButton, this.nextButton, this.rangeLabel];
    this.element = createElement("p", { className: "pager" }, ...children);
  }

  /** Updates the buttons and the label for `items`, and returns the items of the current page. */
  selectPage(items) {
    const { itemLabel, pageSize } = this;
    const lastPageIndex = Math.max(0, Math.ceil(items.length / pageSize) - 1);
    this.startIndex = Math.max(0, Math.min(this.startIndex, lastPageIndex * pageSize));
    const endIndex = Math.min(this.startIndex + pageSize, items.length);
    this.rangeLabel.textContent =
      `${itemLabel} ${this.startIndex + 1} to ${endIndex} of ${items.length}`;
    this.previousButton.disabled = this.startIndex === 0;
    this.nextButton.disabled = endIndex === items.length;
    this.element.hidden = items.length <= pageSize;
    return items.slice(this.startIndex, endIndex);
  }
}

/**
 * Wraps the async function `draw` so that calls never overlap, and only the latest queued call
 * runs. The view `root` is marked as busy meanwhile, and shows any error that `draw` throws.
 */
function serializeDraws(root, draw) {
  let queue = Promise.resolve();
  let latestCallId = 0;
  const errorMessage = createElement("p", { className: "warning" });
  return () => {
    const callId = ++latestCallId;
    root.ariaBusy = "true";
    queue = queue.then(async () => {
      if (callId !== latestCallId) return;
      errorMessage.remove();
      try {
        await draw();
      } catch (error) {
        // The previous plots do not match the new menu values.
        clearPlots(root.querySelector(".panels"));
        errorMessage.textContent = `This could not be drawn: ${error}`;
        root.append(errorMessage);
        console.error(error);
      }
      if (callId === latestCallId) root.ariaBusy = "false";
    });
    return queue;
  };
}
