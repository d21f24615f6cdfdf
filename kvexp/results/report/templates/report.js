// Wires the controls to what they show. Their choices go in the history, so that Back restores both together.
const PRINTED_WIDTH = 670; // pixels that fit upright A4 or Letter
const controls = [...document.querySelectorAll("input[id], select[id]")];
const field = (control) => (control.type === "checkbox" ? "checked" : "value");
const on = (ids, action) => ids.forEach((id) => byId(id)?.addEventListener("input", action));

function remember() {
  const choices = Object.fromEntries(controls.map((control) => [control.id, control[field(control)]]));
  try {
    history.replaceState({ choices, runs: data.runs.map((run) => run.id).join(), rowsPage, wantedTask, wantedContext }, "");
  } catch {} // a sandboxed frame, such as MLflow's, may refuse
}

function recall() {
  if (history.state?.runs !== data.runs.map((run) => run.id).join()) return; // the report may have been rebuilt
  ({ rowsPage, wantedTask, wantedContext } = history.state);
  for (const control of controls) control[field(control)] = history.state.choices[control.id] ?? control[field(control)];
}

function showChosen() {
  showPair();
  showRows();
  showViewer();
}

function chooseRuns(context) {
  [rowsPage, wantedContext] = [0, context];
  showChosen();
}

function turnPage(step) {
  rowsPage = step ? rowsPage + step : 0;
  remember();
  showRows();
}

document.addEventListener("click", (event) => {
  const [heading, link] = [event.target.closest(".scroll thead th"), event.target.closest("nav a")];
  if (heading) sortBy(heading);
  if (link) {
    event.preventDefault(); // in MLflow's frame, a link within the page leads nowhere
    byId(link.getAttribute("href").slice(1)).scrollIntoView();
  }
});
// Paper does not scroll, so a wide table shrinks.
addEventListener("beforeprint", () => {
  for (const table of document.querySelectorAll(".scroll table")) {
    const probe = table.parentNode.appendChild(table.cloneNode(true));
    probe.style = "width: min-content; zoom: 1";
    table.style.setProperty("--fit", Math.min(1, PRINTED_WIDTH / probe.offsetWidth));
    probe.remove();
  }
});

makeMaps();
if (data.runs.length) {
  const options = data.runs.map((run, place) => [place, run.name]);
  const sides = [byId("run-a"), byId("run-b")];
  const boxes = [...document.querySelectorAll(".tokens")];
  sides.forEach((select, side) => fillSelect(select, options, data.opening[side]));
  fillSelect(byId("usage-run"), options, data.opening[0]);
  document.querySelectorAll(".pane select").forEach((select, side) => {
    fillSelect(select, options);
    select.addEventListener("input", () => {
      sides[side].value = select.value;
      chooseRuns(Number(byId("viewer-row").value)); // the reader is looking at that context
    });
    boxes[side].addEventListener("scroll", () => {
      if (boxes[side].matches(":hover")) boxes[1 - side].scrollTop = boxes[side].scrollTop;
    });
  });
  addPositions();
}
recall();
filterRuns();
showMaps();
if (data.runs.length) {
  showUsage();
  showChosen();
  byId("rows-back").onclick = () => turnPage(-1);
  byId("rows-on").onclick = () => turnPage(1);
}
on(["filter"], filterRuns);
on(["filter", "map-scale"], showMaps);
on(["usage-run", "usage-measure"], showUsage);
on(["run-a", "run-b"], () => chooseRuns(null));
on(["rows-task"], () => (wantedTask = byId("rows-task").value));
on(["rows-task", "rows-outcome", "rows-search"], () => turnPage(0));
on(["viewer-row"], () => (wantedContext = Number(byId("viewer-row").value)));
on(["viewer-row"], showViewer);
document.addEventListener("input", remember);
