// The view of `count`. A row is an item with its totals. `visitors` and `seconds_in` start with the whole picture's.
const rows = data.rows.filter((row) => row.visitors), sum = (of) => rows.reduce((total, row) => total + of(row), 0);
const highest = rows.reduce((most, row) => Math.max(most, row.highest_count), 0);
const TERMS = {
  Figure: "Whatever usually moves in this scene, as learned from the footage. A thing of the same size and shape counts too.",
  Track: "One figure, followed through occlusions of up to three seconds. One who leaves and returns is a new track.",
  "Zones and lines": "These go by the feet.",
};

// The mean count through time, over the highest in each stretch. It has a gap where frames could not be counted.
function countChart(row, points) {
  const [left, top, bottom] = [34, 10, 140], length = footageTime(row.seconds, row.pauses), ceiling = Math.max(1, row.highest_count);
  const y = (figures) => bottom - ((bottom - top) * figures) / ceiling;
  const chart = svg("svg", { class: "timeline", height: bottom + 22, role: "img", "aria-label": "The count through time" });
  return redrawn(chart, (width) => {
    const right = width - 16, across = (time) => left + ((right - left) * time) / length;
    const edges = [...points.map(([time]) => across(footageTime(time, row.pauses))), right];
    const steps = (column) =>
      points.map((point, n) => (point[1] === null ? "" : `${points[n - 1]?.[1] == null ? "M" : "L"}${edges[n]},${y(point[column])}H${edges[n + 1]}`));
    const area = points.map((point, n) => `M${edges[n]},${bottom}V${y(point[2])}H${edges[n + 1]}V${bottom}`);
    chart.replaceChildren(
      ...present([
        ticks(0, ceiling, stepFor(ceiling, 5, [1, 2, 5, 10, 20, 50, 100, 200])).map((figures) => [
          svg("line", { class: "axis", x1: left, x2: right, y1: y(figures), y2: y(figures) }),
          svg("text", { x: left - 8, y: y(figures) + 4, "text-anchor": "end" }, whole(figures)),
        ]),
        ticks(0, length, stepFor(length, (right - left) / 70, TIME_STEPS)).map((time) =>
          svg("text", { x: across(time), y: bottom + 18, "text-anchor": "middle" }, clock(sourceTime(time, row.pauses), 0)),
        ),
        svg("path", { class: "link", d: area.join("") }),
        svg("path", { class: "curve", d: steps(1).join("") }),
      ]),
    );
  });
}

function totalsOf(some) {
  const total = (of) => some.reduce((all, row) => all + of(row), 0);
  const table = (heads, lines) =>
    html("table", {}, html("tr", {}, heads.map((head) => html("th", {}, head))), lines.map((line) => html("tr", {}, line.map((cell) => html("td", {}, cell)))));
  const zones = ["The whole picture", ...data.zones].map((name, n) => {
    const visitors = total((row) => row.visitors[n]);
    return [name, whole(visitors), visitors ? `${(total((row) => row.seconds_in[n]) / visitors).toFixed(1)} s` : "none"];
  });
  const lines = data.lines.map((line, n) => {
    const ways = Object.keys(some[0].crossings[n]).map((way) => `${whole(total((row) => row.crossings[n][way]))} ${way}`);
    return [`${n + 1}: from ${line.slice(0, 2).join(", ")} to ${line.slice(2).join(", ")}`, ways.join(", ")];
  });
  return card(table(["Area", "Tracks", "Mean stay"], zones), lines.length && table(["Line", "Crossings"], lines));
}

async function itemView(row) {
  const view = await load(row.key), { busiest, map, model } = view;
  const clip = busiest && html("div", {}, figure(previewFrame(busiest), "The busiest stretch", "Each track has its number and its colour."));
  const panels = html(
    "div",
    { class: "panels pair" },
    map && figure(frame(map), "Where they go", "The longer that feet were there, the redder."),
    model && figure(frame(model), "The usual figure", `Its shapes and sizes, learned from ${count(data.lone, "lone figure")}.`),
  );
  return [
    html("h2", {}, row.name),
    quiet(`${count(row.visitors[0], "track")} in ${clock(row.seconds, 0)} · ${row.mean_count.toFixed(1)} figures in view on average, and at most ${row.highest_count}`),
    notesOf([view]),
    row.uncounted_frames && note(`${count(row.uncounted_frames, "frame")} could not be counted: the camera was moved or covered.`),
    html("div", { class: clip ? "beside" : "" }, clip && card(clip, previewPlayer(clip, busiest)), totalsOf([row])),
    view.points && card(html("h3", {}, "Figures in view"), countChart(row, view.points)),
    map ? card(panels) : view.points && note(`Pictures were made for the ${data.top} busiest items.`),
    glossary(TERMS),
  ];
}

const answer = `${count(sum((row) => row.visitors[0]), "track")} in ${count(rows.length, "item")}, and at most ${highest} at once`;
browseSearched({
  summary: answer,
  filters: { "With figures": (row) => row.visitors[0] > 0 },
  cells: (row) => [html("span", { class: "quiet" }, count(row.visitors[0], "track")), bar(row.highest_count / (highest || 1))],
  view: itemView,
  overview: rows.length > 1 && { name: "All items", view: () => [html("h2", {}, answer), totalsOf(rows), glossary(TERMS)] } || undefined,
  verb: "counted",
  doubt: "Mend or replace the file, and run the command again.",
});
