"use strict";
// Text from a dataset or a model enters the page only as text nodes and properties, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);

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

function fillSelect(select, labels, chosen = 0) {
  select.replaceChildren(...labels.map((label) => new Option(label)));
  select.selectedIndex = chosen;
}

// The place of the last run that removes the most without removing everything, or -1 if none is `wanted`.
function hardest(runs, wanted = () => true) {
  const removed = (run) => Math.round(100 * (run.removed % 1));
  const most = Math.max(...runs.filter(wanted).map(removed));
  return runs.findLastIndex((run) => wanted(run) && removed(run) === most);
}

function filterRuns() {
  const wanted = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const item of document.querySelectorAll("[data-run]")) {
    item.hidden = !wanted.every((word) => item.dataset.run.toLowerCase().includes(word));
  }
  const runs = [...byId("runs").tBodies[0].rows];
  const shown = runs.filter((run) => !run.hidden).length;
  byId("filter-count").textContent = wanted.length ? `${shown} of ${runs.length}` : "";
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "descending" ? 1 : -1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = (row) => row.cells[heading.cellIndex]?.textContent.trim() ?? "";
  const order = (a, b) => parseFloat(a) - parseFloat(b) || a.localeCompare(b);
  body.append(...[...body.rows].sort((a, b) => !text(a) - !text(b) || sign * order(text(a), text(b))));
}

function showUsage() {
  const usage = data.usage[byId("usage-run").selectedIndex];
  const whole = (values) => sum(values.slice(0, data.classes.length)); // an answer's tokens are in a class too
  const line = (name, tokens, kept) => [
    String(name),
    ...tokens.map((count, i) => {
      const shares = { rate: kept[i] / count, budget: kept[i] / whole(kept), context: count / whole(tokens) };
      const share = shares[byId("usage-measure").value];
      if (!Number.isFinite(share)) return element("td");
      return heated(element("td", { className: "heat" }, `${(100 * share).toFixed(1)}%`), share);
    }),
  ];
  fillTable(byId("usage-tasks"), ["task", ...data.classes, "answer"], usage.tasks.map((task) => line(...task)));
  fillTable(byId("usage-layers"), ["layer", ...data.classes], usage.layers.map((kept, i) => line(i, usage.tokens, kept)));
}

const currentRow = () => data.viewer.rows[byId("viewer-row").selectedIndex];
const viewable = (row) => row.outcomes.filter((outcome) => outcome.heads !== undefined);
const scoreText = (outcome) => (outcome.score === null ? "" : outcome.score.toFixed(0));

// For each character of the context, whether it lies inside a reference answer, as keep_rate/answer counts them.
function answerCharacters(context, answers) {
  const inside = new Uint8Array(context.length);
  for (const answer of answers.map((text) => text.trim()).filter(Boolean)) {
    const pattern = new RegExp(`(?<![a-z0-9])${answer.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")}(?![a-z0-9])`, "gi");
    for (const match of context.matchAll(pattern)) inside.fill(1, match.index, match.index + match[0].length);
  }
  return inside;
}

// Tokens in groups that end where a written character does: byte pieces and vowel signs cannot be drawn alone.
function wholeCharacters(texts) {
  const starts = new Set(Array.from(new Intl.Segmenter().segment(texts.join("")), (segment) => segment.index));
  const groups = [];
  let offset = 0;
  texts.forEach((text, position) => {
    if (!groups.length || (text && starts.has(offset))) groups.push({ offset, text: "", positions: [] });
    groups.at(-1).text += text;
    groups.at(-1).positions.push(position);
    offset += text.length;
  });
  return groups;
}

function showPane(pane) {
  const row = currentRow();
  const outcome = viewable(row)[pane.querySelector("select").selectedIndex];
  const texts = data.viewer.texts[outcome.texts];
  const demoted = new Set(outcome.demoted);
  const inside = answerCharacters(texts.join(""), row.answers);
  const spans = document.createDocumentFragment();
  for (const { offset, text, positions } of wholeCharacters(texts)) {
    const heads = positions.map((position) => outcome.heads.charCodeAt(position) - data.viewer.firstCharacter);
    const which = heads.length > 1 ? `tokens ${positions[0]} to ${positions.at(-1)}` : `token ${positions[0]}`;
    const title = `${which}: kept by ${heads.join(", ")} of ${outcome.allHeads} heads`;
    // The root keeps differences visible at high ratios, where few heads keep any token.
    const heat = Math.sqrt(sum(heads) / heads.length / outcome.allHeads);
    const span = heated(element("span", { title }, text.replaceAll("\n", "↵\n")), heat);
    span.classList.toggle("demoted", positions.some((position) => demoted.has(position)));
    span.classList.toggle("answer", inside.subarray(offset, offset + text.length).includes(1));
    spans.append(span);
  }
  if (outcome.hidden) spans.append(element("p", { className: "hint" }, `${outcome.hidden} more tokens are not shown.`));
  pane.querySelector(".tokens").replaceChildren(spans);
  const label = outcome.score === null ? "Answer: " : `Answer (score ${scoreText(outcome)}): `;
  pane.querySelector(".prediction").replaceChildren(element("b", {}, label), outcome.prediction.trim());
}

// Open on a demoted run beside its twin, or else on the two hardest compressions; afterwards keep the reader's choice.
function showRow() {
  const row = currentRow();
  const outcomes = viewable(row);
  const names = outcomes.map((outcome) => outcome.name);
  const twinOf = (outcome) => outcomes.findIndex((other) => other.key === outcome.twin);
  const demoted = hardest(outcomes, (outcome) => twinOf(outcome) >= 0);
  const right = demoted >= 0 ? demoted : hardest(outcomes);
  const left = demoted >= 0 ? twinOf(outcomes[right]) : hardest(outcomes, (outcome) => outcome !== outcomes[right]);
  const defaults = [left, right];
  byId("viewer-question").textContent = row.question.trim();
  byId("viewer-answers").textContent = row.answers.join(" | ") || "none";
  document.querySelectorAll(".pane").forEach((pane, side) => {
    pane.hidden = defaults[side] < 0;
    if (pane.hidden) return;
    const select = pane.querySelector("select");
    fillSelect(select, names, names.includes(select.value) ? names.indexOf(select.value) : defaults[side]);
    showPane(pane);
    const tokens = pane.querySelector(".tokens");
    tokens.scrollTop = (tokens.querySelector(".answer")?.offsetTop ?? 0) - tokens.clientHeight / 3;
  });
  const lines = row.outcomes.map((outcome) => [
    outcome.name,
    element("td", {}, scoreText(outcome)),
    element("td", { className: "text" }, outcome.prediction.trim()),
  ]);
  fillTable(byId("viewer-table"), ["Run", "Score", "Answer"], lines);
}

byId("filter").addEventListener("input", filterRuns);
document.addEventListener("click", (event) => {
  const heading = event.target.closest("thead th");
  if (heading) sortBy(heading);
});
if (data.usage.length) {
  fillSelect(byId("usage-run"), data.usage.map((usage) => usage.name), hardest(data.usage));
  byId("usage-run").addEventListener("change", showUsage);
  byId("usage-measure").addEventListener("change", showUsage);
  showUsage();
}
if (data.viewer.rows.length) {
  fillSelect(byId("viewer-row"), data.viewer.rows.map((row) => row.label));
  byId("viewer-row").addEventListener("change", showRow);
  const boxes = [...document.querySelectorAll(".tokens")];
  document.querySelectorAll(".pane").forEach((pane, side) => {
    pane.querySelector("select").addEventListener("change", () => showPane(pane));
    boxes[side].addEventListener("scroll", () => {
      if (boxes[side].matches(":hover")) boxes[1 - side].scrollTop = boxes[side].scrollTop;
    });
  });
  showRow();
}
