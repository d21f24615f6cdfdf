// One context token by token, under the two chosen runs.
let wantedContext = null; // until the reader chooses, the first that A lost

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

function showPane(pane, view, outcome) {
  const [tokens, prediction] = [pane.querySelector(".tokens"), pane.querySelector(".prediction")];
  tokens.replaceChildren();
  if (!outcome) return prediction.replaceChildren("This run has no view of this context.");
  const texts = view.texts[outcome.texts];
  const demoted = new Set(outcome.demoted);
  const inside = answerCharacters(texts.join(""), view.answers);
  const spans = document.createDocumentFragment();
  for (const { offset, text, positions } of wholeCharacters(texts)) {
    const heads = positions.map((position) => outcome.heads[position]);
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
  tokens.append(spans);
  tokens.scrollTop = (tokens.querySelector(".answer")?.offsetTop ?? 0) - tokens.clientHeight / 3;
  const label = outcome.score === null ? "Answer: " : `Answer (score ${outcome.score.toFixed(0)}): `;
  prediction.replaceChildren(element("b", {}, label), outcome.prediction);
}

const showViewer = inTurn(async () => {
  if (!data.contexts.length) return;
  const [a, b] = chosenPair();
  const remarks = [" (A lost)", " (A won)", "", " (not in A)"];
  const rank = ({ values }) => (!(a in values) ? 3 : values[a] < values[b] ? 0 : values[a] > values[b] ? 1 : 2);
  const ranked = [...data.contexts.entries()].sort(([, x], [, y]) => rank(x) - rank(y));
  fillSelect(byId("viewer-row"), ranked.map(([i, row]) => [i, rowName(row) + remarks[rank(row)]]), wantedContext);
  const [shown, all] = [data.contexts.filter((row) => a in row.values).length, data.runs[a].rows];
  byId("viewer-sample").textContent =
    shown < all ? `A sample: ${shown} of A's ${counted(all)} rows, favouring those on which runs differ.` : "";
  const view = await unpack(`view-${byId("viewer-row").value}`);
  byId("viewer-question").textContent = view.question;
  byId("viewer-answers").textContent = view.answers.join(" | ") || "none";
  document.querySelectorAll(".pane").forEach((pane, side) => {
    pane.querySelector("select").value = [a, b][side];
    showPane(pane, view, view.outcomes[[a, b][side]]);
  });
});

function viewContext(context) {
  wantedContext = context;
  remember();
  showViewer().then(() => byId("viewer").scrollIntoView());
}
