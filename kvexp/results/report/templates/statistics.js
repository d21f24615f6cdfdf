// A paired difference, step for step as in analysis/spread.py. A browser test holds the two to the same numbers.
const TIE = 1e-9;
const TAIL = 0.025;

function logGamma(x) {
  if (x < 15) return logGamma(x + 1) - Math.log(x);
  return (x - 0.5) * Math.log(x) - x + 0.5 * Math.log(2 * Math.PI) + 1 / (12 * x) - 1 / (360 * x ** 3) + 1 / (1260 * x ** 5);
}

// The regularised incomplete beta function, by its continued fraction.
function beta(a, b, x) {
  if (x <= 0) return 0;
  if (x > (a + 1) / (a + b + 2)) return 1 - beta(b, a, 1 - x);
  let fraction = 1;
  for (let m = 40 + 4 * Math.ceil(Math.sqrt(a + b)); m >= 0; m--) {
    fraction = 1 - ((a + m) * (a + b + m) * x) / ((a + 2 * m) * (a + 2 * m + 1)) / fraction;
    if (m) fraction = 1 + (m * (b - m) * x) / ((a + 2 * m - 1) * (a + 2 * m)) / fraction;
  }
  return Math.exp(a * Math.log(x) + b * Math.log1p(-x) + logGamma(a + b) - logGamma(a) - logGamma(b)) / a / fraction;
}

function betaInverse(a, b, level) {
  let [low, high] = [0, 1];
  for (let i = 0; i < 50; i++) {
    if (beta(a, b, (low + high) / 2) < level) low = (low + high) / 2;
    else high = (low + high) / 2;
  }
  return low;
}

function clopperPearson(share, trials) {
  const [hits, misses] = [share * trials, (1 - share) * trials];
  return [hits > TIE ? betaInverse(hits, misses + 1, TAIL) : 0, misses > TIE ? betaInverse(hits + 1, misses, 1 - TAIL) : 1];
}

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) (groups.get(key(item)) ?? groups.set(key(item), []).get(key(item))).push(item);
  return [...groups.values()];
}

// `rows` have a task, a context and the two values, a and b.
function paired(rows, scale) {
  const total = (items, part) => sum(items.map(part));
  const mean = (items, part) => total(items, part) / items.length;
  const change = (row) => (Math.abs(row.a - row.b) > TIE ? row.a - row.b : 0);
  const byTask = grouped(rows, (row) => row.task);
  const overall = (part) => mean(byTask, (task) => mean(task, part));
  const value = overall(change);
  const tasks = byTask.map((task) =>
    grouped(task, (row) => row.context).map((members) => ({
      context: members[0].context,
      found: mean(members, change),
      weight: members.length / task.length / byTask.length,
    })),
  );
  const contexts = grouped(tasks.flat(), (entry) => entry.context);
  const [n, fewest] = [contexts.length, -largest(tasks.map((task) => -task.length))];
  const strata = fewest > 1 ? tasks : [tasks.flat()];
  for (const stratum of strata) {
    const size = fewest > 1 ? stratum.length : n;
    const centre = total(stratum, (e) => e.weight * e.found) / total(stratum, (e) => e.weight);
    for (const e of stratum) e.residual = e.weight * (e.found - centre) * Math.sqrt(size / Math.max(size - 1, 1));
  }
  const variance = total(contexts, (entries) => total(entries, (e) => e.residual) ** 2);
  const parts = strata.map((stratum) => total(stratum, (e) => e.residual ** 2));
  const welch = sum(parts) ** 2 / total(parts, (part, i) => part ** 2 / (strata[i].length - 1));
  const freedom = Math.min(fewest > 1 && sum(parts) > TIE ** 2 ? welch : n, n - 1);
  const commonest = (stratum) => largest(grouped(stratum, (e) => Math.round(e.found * 1e6) + 0).map((kind) => kind.length));
  const varying = variance > TIE ** 2 ? total(strata, (stratum) => stratum.length - commonest(stratum)) : 0;
  const trials = 1 / total(contexts, (entries) => total(entries, (e) => e.weight) ** 2);
  const moved = contexts.map((entries) => total(entries, (e) => e.weight * e.found)).filter((share) => Math.abs(share) > TIE);

  const scores = rows.flatMap((row) => [row.a, row.b]).filter((score) => score > 0);
  const full = scores.length ? mean(scores, (score) => score > 100 - TIE) : 1;
  const [unseen, graded] = scale === "score" ? [Math.max(25, 100 * full), full < 1] : [0, true];
  const wary = !(graded && varying && n >= 5) && (n < 10 || fewest < 2 || varying < 6);
  const error = Math.sqrt(variance + (2 * (1 - moved.length / n) * (variance + (unseen / trials) ** 2)) / (varying + 1));

  let ends = null;
  if (!wary) {
    const reach = Math.sqrt(freedom * (1 / betaInverse(freedom / 2, 0.5, 2 * TAIL) - 1)) * error;
    ends = [value - reach, value + reach].map((end) => (scale === "score" ? Math.max(-100, Math.min(end, 100)) : end));
  } else if (scale === "score") {
    const [gain, loss] = [1, -1].map((sign) => clopperPearson(total(moved, (s) => Math.max(sign * s, 0)) / 100, trials));
    ends = [100 * (gain[0] - loss[1]), 100 * (gain[1] - loss[0])];
  }
  const alike = largest(moved.map(Math.abs)) + largest(moved.map((share) => -Math.abs(share))) < TIE;
  const rarer = Math.min(...[1, -1].map((sign) => total(moved, (share) => sign * share > 0)));
  let p = 1;
  if (moved.length && (wary || (!graded && alike))) p = Math.min(1, 2 * beta(moved.length - rarer, rarer + 1, 0.5));
  else if (moved.length) p = beta(freedom / 2, 0.5, freedom / (freedom + (value / error) ** 2));
  const [wins, losses] = (scale === "score" ? [1, -1] : [-1, 1]).map((sign) => total(rows, (row) => sign * change(row) > 0));
  return { value, ends, wary, p, holm: p, wins, losses, rows: rows.length, a: overall((r) => r.a), b: overall((r) => r.b) };
}

function correct(family) {
  let highest = 0;
  [...family].sort((x, y) => x.p - y.p).forEach((found, rank) => {
    found.holm = highest = Math.min(1, Math.max(highest, (family.length - rank) * found.p));
  });
}
