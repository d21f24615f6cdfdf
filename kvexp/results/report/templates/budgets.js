// Where each run's budget went: by layer and head, by position, and by class of token.
const RAMP = ["#ffffe5", "#c7e9b4", "#41b6c4", "#225ea8", "#081d58"];
const maps = [];

function colour(share) {
  const place = Math.min(share, 1 - 1e-9) * (RAMP.length - 1);
  const channels = (stop) => RAMP[stop].match(/\w\w/g).map((hex) => parseInt(hex, 16));
  const [from, to] = [channels(Math.floor(place)), channels(Math.floor(place) + 1)];
  return [...from.map((channel, i) => channel + (to[i] - channel) * (place % 1)), 255];
}

// Labels for `count` cells, at most `most` of them, each beside its cell.
function axis(className, count, most) {
  const step = Math.ceil(count / most);
  return element("div", { className }, ...range(count).map((i) => element("span", {}, i % step ? "" : String(i))));
}

function makeMaps() {
  const even = [];
  for (const run of data.runs) {
    const [all, layers, heads] = [run.kept.flat(), run.kept.length, run.kept[0].length];
    const [mean, most, least] = [sum(all) / all.length, largest(all), -largest(all.map((kept) => -kept))];
    if (most === least) {
      even.push(element("span", {}, `${run.name} (${mean.toFixed(1)}); `));
      even.at(-1).dataset.runs = run.id;
      continue;
    }
    const canvas = element("canvas", { width: layers, height: heads });
    canvas.onmousemove = (event) => {
      const cell = (offset, size, count) => Math.max(0, Math.min(Math.floor((offset / size) * count), count - 1));
      const [layer, head] = [cell(event.offsetX, canvas.clientWidth, layers), cell(event.offsetY, canvas.clientHeight, heads)];
      const kept = run.kept[layer][head];
      const text = `layer ${layer}, head ${head}: ${kept.toFixed(1)} pairs, ${percent(kept / run.contextTokens)} of the context`;
      const tip = Object.assign(byId("tip"), { hidden: false, textContent: text });
      tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
      tip.style.top = `${event.clientY + 14}px`;
    };
    canvas.onmouseleave = () => (byId("tip").hidden = true);
    const [down, across] = [element("small", { className: "down" }, "KV head"), element("small", { className: "across" }, "layer")];
    const map = element("div", { className: "map" }, down, axis("heads", heads, 8), canvas, axis("layers", layers, 10), across);
    const extremes = element("small", {}, `${mean.toFixed(1)} pairs a head, from ${least.toFixed(1)} to ${most.toFixed(1)}`);
    const figure = element("figure", {}, element("figcaption", {}, run.name, element("br"), extremes), map);
    figure.dataset.runs = run.id;
    byId("maps").append(figure);
    maps.push({ run, figure, canvas, mean, most });
  }
  if (even.length) byId("maps-even").append("The same number of pairs in every layer and head: ", ...even);
  byId("map-scale").closest("p").hidden = !maps.length;
  byId("map-ramp").style.background = `linear-gradient(to right, ${RAMP})`;
}

function showMaps() {
  const [ofContext, shown] = [byId("map-scale").value === "context", maps.filter((map) => !map.figure.hidden)];
  const unit = (map) => (ofContext ? map.run.contextTokens : map.mean);
  const top = largest(shown.map((map) => map.most / unit(map)));
  byId("map-top").textContent = !shown.length ? "" : ofContext ? percent(top) : `${top.toFixed(1)} times`;
  for (const map of shown) {
    const { width, height } = map.canvas;
    const pixels = new ImageData(width, height);
    map.run.kept.forEach((heads, layer) =>
      heads.forEach((kept, head) => pixels.data.set(colour(kept / unit(map) / top), 4 * (head * width + layer))),
    );
    map.canvas.getContext("2d").putImageData(pixels, 0, 0);
  }
}

function addPositions() {
  const table = byId("class-table").querySelector("table");
  table.tHead.rows[0].append(element("th", {}, "by position", element("br"), element("small", {}, "start to end")));
  data.runs.forEach((run, place) => {
    const bars = run.positions.map((rate) => element("i", { title: percent(rate), style: `height:${percent(rate)}` }));
    table.tBodies[0].rows[place].append(element("td", {}, element("div", { className: "bars" }, ...bars)));
  });
}

function showUsage() {
  const usage = data.runs[byId("usage-run").value];
  const whole = (values) => sum(values.slice(0, data.classes.length)); // an answer's tokens are in a class too
  const line = (name, tokens, kept) => [
    String(name),
    ...tokens.map((count, i) => {
      const shares = { rate: kept[i] / count, budget: kept[i] / whole(kept), context: count / whole(tokens) };
      const share = shares[byId("usage-measure").value];
      if (!Number.isFinite(share)) return element("td");
      return heated(element("td", { className: "heat" }, percent(share)), share);
    }),
  ];
  fillTable(byId("usage-tasks"), ["task", ...data.classes, "answer"], usage.tasks.map((task) => line(...task)));
  fillTable(byId("usage-layers"), ["layer", ...data.classes], usage.layers.map((kept, i) => line(i, usage.tokens, kept)));
}
