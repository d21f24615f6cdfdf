// Every word must hold. `key=a,b` asks for a setting's exact value; `a,b` for a press, or else for part of a name or id.
const filterable = Object.entries(data.filterable).map(([id, run]) => ({ id, ...run }));

function wordTest(word) {
  const [, key, list] = word.match(/^(?:([^=]+)=)?(.*)$/);
  const choices = list.split(",").filter(Boolean);
  const lower = (value) => (Array.isArray(value) ? `[${value}]` : String(value)).toLowerCase();
  if (key && filterable.some((run) => key in run.facets)) {
    const equal = (value, choice) => lower(value) === choice || (typeof value === "number" && value === Number(choice));
    return (run) => key in run.facets && (!list || [list, ...choices].some((choice) => equal(run.facets[key], choice)));
  }
  const tests = (key ? [word] : choices).map((choice) =>
    filterable.some((run) => lower(run.facets.press) === choice)
      ? (run) => lower(run.facets.press) === choice
      : (run) => lower(run.name).includes(choice) || (choice.length > 3 && run.id.startsWith(choice)),
  );
  return (run) => tests.some((test) => test(run));
}

function filterRuns() {
  const words = byId("filter").value.toLowerCase().replace(/\s*([,=])\s*/g, "$1").split(/\s+/).filter(Boolean);
  const tests = words.map(wordTest);
  const shown = new Set(filterable.filter((run) => tests.every((test) => test(run))).map((run) => run.id));
  for (const item of document.querySelectorAll("[data-runs]")) {
    item.hidden = !item.dataset.runs.split(" ").some((id) => shown.has(id));
  }
  byId("filter-count").textContent = words.length ? `${shown.size} of ${filterable.length}` : "";
}
