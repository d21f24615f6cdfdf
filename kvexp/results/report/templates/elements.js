"use strict";
// Text from a dataset or a model enters the page only as text nodes and properties, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const range = (count) => [...Array(count).keys()];
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const counted = (count) => count.toLocaleString("en");

// The JSON that `answers.packed` put in the element of this name.
const unpacked = new Map();
function unpack(name) {
  if (!unpacked.has(name)) {
    const text = atob(byId(name).textContent);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    unpacked.set(name, new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json());
  }
  return unpacked.get(name);
}

// A function that runs `show` after its earlier calls have ended, so that the reader's last choice is what stays.
function inTurn(show) {
  let last = Promise.resolve();
  return () => (last = last.catch(() => {}).then(show));
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function heated(made, share) {
  made.style.setProperty("--heat", share);
  return made;
}

function fillTable(table, headings, lines) {
  table.replaceChildren(
    element("thead", {}, element("tr", {}, ...headings.map((heading) => element("th", {}, heading)))),
    element("tbody", {}, ...lines.map(([name, ...cells]) => element("tr", {}, element("th", {}, name), ...cells))),
  );
}

// `options` are pairs of a value and a label. The choice is `wanted` if that is among them, or else the first.
function fillSelect(select, options, wanted = select.value) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  select.selectedIndex = Math.max(0, options.findIndex(([value]) => String(value) === String(wanted)));
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "descending" ? 1 : -1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = (row) => row.cells[heading.cellIndex]?.textContent.trim().replace(/^</, "") ?? "";
  const order = (a, b) => parseFloat(a) - parseFloat(b) || a.localeCompare(b, "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => !text(a) - !text(b) || sign * order(text(a), text(b))));
}
