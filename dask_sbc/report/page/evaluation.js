// The metrics of `evaluate`: curves, confusion tables, and the mistakes by name.
const MOST_NAMES = 500;
const RADII = { current: 3, best_f1: 5.5, at_recall: 8 }; // rings of three sizes, since the tables may coincide
const ring = (key, cx, cy) => svg("circle", { class: `point ${key}`, cx, cy, r: RADII[key] });

function labelText(row) {
  const mistake = row.mistake && html("strong", { class: "alarm" }, row.flagged ? "A false alarm. " : "A miss. ");
  return row.label && html("p", {}, mistake, `Labelled ${row.label}.`);
}

function mistakeFilters() {
  if (!data.rows.some((row) => row.label)) return {};
  return { Missed: (row) => row.mistake && !row.flagged, "False alarms": (row) => row.mistake && row.flagged };
}

// A curve in the unit square. `chance` is the curve of random scores, and `marks` holds [table's key, x, y].
function plot(title, across, up, points, chance, marks) {
  const x = (share) => 48 + 260 * share, y = (share) => 272 - 260 * share;
  const line = (kind, path) => svg("polyline", { class: kind, points: path.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") });
  const text = (attributes, words) => svg("text", { "text-anchor": "middle", ...attributes }, words);
  const drawing = svg(
    "svg",
    { viewBox: "0 0 320 314", role: "img", "aria-label": title },
    [0, 0.25, 0.5, 0.75, 1].map((share) => [
      line("axis", [[share, 0], [share, 1]]),
      line("axis", [[0, share], [1, share]]),
      text({ x: x(share), y: y(0) + 18 }, `${share}`),
      text({ x: x(0) - 8, y: y(share) + 4, "text-anchor": "end" }, `${share}`),
    ]),
    text({ x: x(0.5), y: 310 }, across),
    text({ transform: `translate(10 ${y(0.5)}) rotate(-90)` }, up),
    line("threshold", chance),
    line("curve", points),
    marks.map(([key, a, b]) => ring(key, x(a), y(b))),
  );
  return html("figure", {}, drawing, html("figcaption", {}, html("strong", {}, title)));
}

function confusionTable(tables) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  const heads = ["", "Threshold", "Caught", "Missed", "False alarms", "Passed", "Precision", "Recall", "F1"];
  const lines = tables.map(([key, title, table]) =>
    line("td", [
      [svg("svg", { width: 24, height: 18, style: "vertical-align: middle" }, ring(key, 9, 9)), title],
      `${table.threshold}`.length > 12 ? table.threshold.toFixed(2) : `${table.threshold ?? "several"}`,
      ...[table.true_positives, table.false_negatives, table.false_positives, table.true_negatives].map(whole),
      ...[table.precision, table.recall, table.f1].map((rate) => rate.toFixed(3)),
    ]),
  );
  return html("div", { class: "scrolls" }, html("table", {}, line("th", heads), lines));
}

function mistakeList(title, names, itemOf) {
  const link = (name) => html("a", { href: `#${encodeURIComponent(itemOf(name).toWellFormed())}` }, name);
  const rest = names.length > MOST_NAMES && quiet(`and ${whole(names.length - MOST_NAMES)} more`);
  const links = html("div", { class: "names" }, names.slice(0, MOST_NAMES).map(link), rest);
  return names.length && html("details", {}, html("summary", {}, title), links);
}

function metricsCard(level, metrics, recall, itemOf) {
  const { normal, anomalous } = metrics, usual = anomalous / (normal + anomalous);
  const tables = Object.entries({ current: "When evaluated", best_f1: "Best F1", at_recall: `Recall ${recall}` })
    .map(([key, title]) => [key, title, metrics[key]])
    .filter(([, , table]) => table);
  // Average precision is the area under steps, not under straight lines between the points.
  const steps = metrics.precision_recall.flatMap(([a, b], at, all) => (at ? [[all[at - 1][0], b], [a, b]] : []));
  const onRoc = tables.map(([key, , table]) => [key, table.false_positives / normal, table.recall]);
  const onSteps = tables.map(([key, , table]) => [key, table.recall, table.precision]);
  const area = `Average precision ${metrics.average_precision.toFixed(4)}`;
  return card(
    html("h3", {}, `${level}: ${whole(normal)} normal, ${whole(anomalous)} anomalous`),
    html(
      "div",
      { class: "plots" },
      plot(`AUROC ${metrics.auroc.toFixed(4)}`, "False-alarm rate", "Recall", metrics.roc, [[0, 0], [1, 1]], onRoc),
      plot(area, "Recall", "Precision", steps, [[0, usual], [1, usual]], onSteps),
    ),
    metrics.aupro && html("p", {}, `AUPRO ${metrics.aupro.toFixed(4)} · best F1 ${metrics.f1.toFixed(4)}`),
    tables.length && confusionTable(tables),
    tables.map(([, title, table]) => [
      mistakeList(`${title}: ${whole(table.false_negatives)} missed`, table.misses, itemOf),
      mistakeList(`${title}: ${count(table.false_positives, "false alarm")}`, table.false_alarms, itemOf),
    ]),
  );
}

function evaluationView({ note: why, items, frames, pixels, wanted_recall: recall }) {
  const advice = "Dashed lines show chance. To use a threshold, pass it to score --threshold.";
  return [
    html("div", {}, html("h2", {}, "Evaluation"), !why && quiet(advice)),
    note(why),
    items && metricsCard("Items", items, recall, (name) => name),
    frames && metricsCard("Frames", frames, recall, (run) => run.slice(0, run.lastIndexOf(":"))),
    pixels && metricsCard("Pixels", pixels),
  ];
}
