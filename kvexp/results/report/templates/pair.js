// The two chosen runs: their paired difference, and their answers row by row.
const ROWS_A_PAGE = 10;
const chosenPair = () => ["run-a", "run-b"].map((id) => Number(byId(id).value));
const rowName = (row) => `${row.task} #${row.index}${row.turn ? `, turn ${row.turn}` : ""}`;
let rowsPage = 0;
let wantedTask = "";

// A's rows, each with its value under both runs and its place among each run's rows.
async function pairedRows([a, b]) {
  const [mine, theirs] = await Promise.all([a, b].map((run) => unpack(`rows-${data.runs[run].rowSet}`)));
  const places = new Map(theirs.key.map((key, place) => [key, place]));
  const sameMeasure = data.runs[a].measure?.name === data.runs[b].measure?.name;
  return mine.key.map((key, place) => {
    const row = { task: mine.task[place], turn: mine.turn[place], index: mine.index[place], context: mine.context[place] };
    const values = { a: mine.values[a]?.[place] ?? null, b: theirs.values[b]?.[places.get(key)] ?? null };
    const gain = (values.a - values.b) * (data.runs[a].measure?.scale === "score" ? 1 : -1);
    const outcome = Math.abs(gain) <= TIE ? "tied" : gain > 0 ? "won" : "lost";
    const known = sameMeasure && values.a !== null && values.b !== null;
    return { ...row, ...values, outcome: known ? outcome : null, places: [place, places.get(key)] };
  });
}

const showPair = inTurn(async () => {
  const pair = chosenPair();
  const [rows, measure] = [await pairedRows(pair), data.runs[pair[0]].measure];
  const tasks = [...new Set(rows.map((row) => row.task))];
  fillSelect(byId("rows-task"), [["", "all"], ...tasks.map((task) => [`task ${task}`, task])], wantedTask);
  const known = rows.filter((row) => row.outcome);
  byId("pair-table").parentNode.hidden = !known.length;
  if (!known.length) return void (byId("pair-note").textContent = "These runs have no scored row in common.");
  const turns = rows.some((row) => row.turn) ? grouped(known, (row) => row.turn) : [];
  const parts = [
    ...grouped(known, (row) => row.task).map((members) => [members[0].task, paired(members, measure.scale)]),
    ...turns.map((members) => [`turn ${members[0].turn}`, paired(members, measure.scale)]),
  ];
  correct(parts.map(([, found]) => found));
  const lines = [["mean of tasks", paired(known, measure.scale)], ...parts];
  const headings = ["task", "rows", "A", "B", "A - B", "95% interval", "A wins", "A loses", "ties", "p", "Holm p"];
  fillTable(byId("pair-table"), headings, lines.map(([name, found]) => [name, ...differenceCells(found, measure)]));
  byId("pair-note").textContent =
    `Paired ${measure.label} on ${counted(known.length)} of A's ${counted(rows.length)} rows. ` +
    `Holm's correction is across the tasks.${lines.some(([, found]) => found.wary && found.ends) ? " † A conservative bound." : ""}`;
});

function differenceCells(found, { digits, scale }) {
  const signed = (value) => (Number(value.toFixed(digits)) < 0 ? "" : "+") + Number(value.toFixed(digits)).toFixed(digits);
  const chance = (p) => (p < 0.001 ? "<0.001" : p.toFixed(3));
  const interval = found.ends ? `[${found.ends.map(signed).join(", ")}]${found.wary ? "†" : ""}` : "";
  const counts = [found.wins, found.losses, found.rows - found.wins - found.losses];
  const texts = [found.rows, found.a.toFixed(digits), found.b.toFixed(digits), signed(found.value), interval];
  const cells = [...texts, ...counts, chance(found.p), chance(found.holm)].map((text) => element("td", {}, String(text)));
  if (found.holm < 2 * TAIL) cells[3].className = found.value > 0 === (scale === "score") ? "gain" : "loss";
  return cells;
}

async function textsOf(run, place) {
  if (place === undefined) return null;
  const chunk = await unpack(`answers-${data.runs[run].rowSet}-${Math.floor(place / data.rowsAChunk)}`);
  return chunk[place % data.rowsAChunk];
}

function answerCell(run, texts, value, className = "") {
  if (!texts) return element("td", { className: "text hint" }, "This run was not asked this row.");
  const { measure } = data.runs[run];
  const samples = texts.given[run].map((text, sample) => {
    const score = texts.scores[run]?.[sample] ?? null;
    return element("p", {}, score === null ? "" : element("small", {}, `${score.toFixed(0)}: `), texts.texts[text]);
  });
  const heading = element("b", {}, value === null ? "" : `${measure.label} ${value.toFixed(measure.digits)}`);
  return element("td", { className: `text ${className}` }, heading, element("div", {}, ...samples));
}

async function showEveryAnswer(line, row, run, texts) {
  const { values } = await unpack(`rows-${data.runs[run].rowSet}`);
  const lines = Object.keys(texts.given).map((other) => [
    data.runs[other].name,
    answerCell(other, texts, values[other]?.[row.places[0]] ?? null),
  ]);
  const table = element("table", { className: "every" });
  fillTable(table, ["run", "answer"], lines);
  line.after(element("tr", {}, element("td", { colSpan: 4 }, element("div", { className: "scroll" }, table))));
}

async function holds(row, pair, query) {
  if (/^#\d+$/.test(query)) return row.index === Number(query.slice(1));
  for (const [side, run] of pair.entries()) {
    const texts = await textsOf(run, row.places[side]);
    const all = texts ? [texts.question, texts.references, ...texts.given[run].map((text) => texts.texts[text])] : [];
    if (all.some((text) => text.toLowerCase().includes(query))) return true;
  }
  return false;
}

const showRows = inTurn(async () => {
  const [pair, outcome, query] = [chosenPair(), byId("rows-outcome").value, byId("rows-search").value.trim().toLowerCase()];
  const all = await pairedRows(pair);
  const task = all.some((row) => `task ${row.task}` === wantedTask) ? wantedTask : "";
  const rows = [];
  for (const row of all) {
    const wanted = (outcome === "all" || row.outcome === outcome) && (!task || `task ${row.task}` === task);
    if (wanted && (!query || (await holds(row, pair, query)))) rows.push(row);
  }
  rowsPage = Math.max(0, Math.min(rowsPage, Math.ceil(rows.length / ROWS_A_PAGE) - 1));
  const start = rowsPage * ROWS_A_PAGE;
  const lines = [];
  for (const row of rows.slice(start, start + ROWS_A_PAGE)) {
    const [mine, theirs] = await Promise.all(pair.map((run, side) => textsOf(run, row.places[side])));
    const every = element("button", {}, "every run");
    every.onclick = () => showEveryAnswer(every.closest("tr"), row, pair[0], mine).then(() => every.remove());
    const context = data.contexts.findIndex((other) => rowName(other) === rowName(row) && pair[0] in other.values);
    const tokens = context < 0 ? "" : element("button", { onclick: () => viewContext(context) }, "tokens");
    const asked = [element("p", {}, mine.question), element("p", {}, element("b", {}, "Reference: "), mine.references || "none")];
    lines.push([
      element("div", {}, element("p", {}, rowName(row)), every, " ", tokens),
      element("td", { className: "text" }, element("div", {}, ...asked)),
      answerCell(pair[0], mine, row.a, { won: "gain", lost: "loss" }[row.outcome]),
      answerCell(pair[1], theirs, row.b),
    ]);
  }
  fillTable(byId("rows"), ["row", "question", ...pair.map((run, side) => `${"AB"[side]}: ${data.runs[run].name}`)], lines);
  const span = `${counted(start + 1)} to ${counted(start + lines.length)} of ${counted(rows.length)}`;
  byId("rows-count").textContent = rows.length ? span : "no rows";
  byId("rows-back").disabled = !start;
  byId("rows-on").disabled = start + ROWS_A_PAGE >= rows.length;
});
