// The report of `score`.
const bits = (value) => value.toFixed(1);
const scored = data.rows.filter((row) => !row.failed && !row.outlier);
const failed = data.rows.filter((row) => row.failed), outliers = data.rows.filter((row) => row.outlier);
const longest = scored.reduce((most, row) => Math.max(most, row.score, 1.05 * (row.threshold ?? 0)), 1);
const during = (event) => `${clock(event.start_seconds)} to ${clock(event.end_seconds)}`;

function legend() {
  const [foot] = data.stops[0], [alarm] = data.stops[1], [top] = data.stops.at(-1);
  const start = foot - 0.15 * (top - foot), share = (value) => (value - start) / (top - start);
  const label = (value, anchor, text) => svg("text", { x: 320 * share(value), y: 44, "text-anchor": anchor }, text);
  const stops = data.stops.map(([value, [r, g, b, a]]) =>
    svg("stop", { offset: share(value), "stop-color": `rgb(${r} ${g} ${b} / ${a / 255})` }),
  );
  const strip = (fill) => svg("rect", { y: 18, width: 320, height: 12, rx: 3, fill });
  return svg(
    "svg",
    { role: "img", "aria-label": "The colour scale" },
    svg("linearGradient", { id: "heat" }, stops),
    svg("text", { y: 11 }, "Irregularity in bits, on one scale for all items"),
    strip("#b4b4b4"),
    strip("url(#heat)"),
    label(foot, "end", bits(foot)),
    data.thresholds.length === 1 && [
      svg("rect", { x: 320 * share(alarm) - 1, y: 16, width: 2, height: 16, fill: "currentColor" }),
      label(alarm, "start", `${bits(alarm)} threshold`),
    ],
    label(top, "end", `${bits(top)}+`),
  );
}

function verdict(row) {
  const score = `Score ${bits(row.score)} bits`;
  if (row.threshold === null) {
    const why = row.self ? "It was composed from itself" : "The reference had nothing to hold out";
    return html("p", {}, `${score}. ${why}, so there is no threshold.`);
  }
  const word = html("strong", { class: row.flagged ? "alarm" : "" }, row.flagged ? "Flagged. " : "Not flagged. ");
  const events = row.events ? ` ${count(row.events, "event")}.` : "";
  return html("p", {}, word, `${score}, against a threshold of ${bits(row.threshold)}.${events}`);
}

function momentCard(row, view, moment) {
  const { closest, box } = moment, event = view.events[moment.event], timed = moment.seconds !== null;
  const [what, why] = event ? reason(event, timed) : [];
  const title = event ? `Event ${moment.event + 1}${timed ? `, ${during(event)}` : ""}: ${what}` : "The peak";
  const at = timed ? ` at ${clock(moment.seconds)}` : "";
  const stand = closest?.searched ? "Closest normal footage" : "Normal footage of a neighbouring piece";
  const panels = html(
    "div",
    { class: "panels compared" },
    figure(frame(moment.overlay), "What is unexplained", `${bits(moment.score)} bits${at}`),
    figure(frame(moment.query, box), "This item", event && placeText([event.x0, event.y0, event.x1, event.y1])),
    figure(
      frame(closest, closest?.box),
      row.self ? "Elsewhere in this item" : stand,
      closest ? originText(closest) : "No piece was found.",
    ),
  );
  const controls = moment.clip && player(panels, moment.clip);
  const section = card(html("h3", {}, title), why && html("p", {}, why), panels, controls, rebuiltPanels(moment.rebuilt, view.size, box));
  section.id = `event-${moment.event}`;
  return section;
}

function eventTable(view) {
  const line = (tag, texts) => html("tr", {}, texts.map((text) => html(tag, {}, text)));
  const lines = view.events.map((event, number) => {
    const place = placeText([event.x0, event.y0, event.x1, event.y1]);
    const [what] = reason(event, view.timeline);
    return line("td", [`${number + 1}`, what, view.timeline ? during(event) : "–", bits(event.peak_score), place]);
  });
  const summary = `All ${whole(lines.length)} events. The ${view.moments.length} strongest are shown below.`;
  const table = html("table", {}, line("th", ["Event", "Why", "Time", "Peak", "Place"]), lines);
  return card(html("details", { id: "events" }, html("summary", {}, summary), table));
}

function timelineCard(row, view) {
  const onEvent = (number) => {
    const target = byId(`event-${number}`) ?? Object.assign(byId("events"), { open: true });
    target.scrollIntoView({ behavior: "smooth" });
  };
  const strip = view.strip.map((still) => figure(frame(still), null, clock(still.seconds)));
  return card(timeline(row, view, onEvent), strip.length && html("div", { class: "panels strip" }, strip));
}

async function outlierView(row) {
  const view = await load(row.key);
  const why = `Held out of the reference, it scores ${bits(row.score)} bits, far above the other good pictures.`;
  const advice = "If it shows a defect, it hides that defect's like. Fit the reference again without it.";
  const picture = view.picture && card(html("div", { class: "panels compared" }, figure(frame(view), "In the reference")));
  return [html("div", {}, html("h2", {}, row.name), html("p", {}, `${why} ${advice}`)), view.notes.map(note), picture];
}

async function itemView(row) {
  if (row.outlier) return outlierView(row);
  const title = html("h2", {}, row.name);
  if (row.failed) return [title, note(`This item could not be scored. ${row.failed}`)];
  const evidence = quiet(`Evidence of its composition (GES): ${whole(row.ges[0])} to ${whole(row.ges[1])} bits.`);
  const head = [
    html("div", {}, title, verdict(row), labelText(row), evidence),
    row.failure && note(`This result is from an earlier run. The latest failed: ${row.failure}`),
    row.flagged && row.events === 0 && note("It rose above the threshold too briefly to count as an event."),
    row.flagged && row.events === null && note("Scoring stopped before its events were found. Run it again."),
    note(row.loss),
    note(row.note),
  ];
  if (!row.key) {
    const needed = scored.indexOf(row) + 1;
    return [head, note(`Pictures were made for the top ${count(data.top, "item")}. For this one, use --top ${needed}.`)];
  }
  const view = await load(row.key), more = view.notes.length - 3;
  return [
    head,
    view.notes.slice(0, 3).map(note),
    more > 0 && html("details", {}, html("summary", {}, `${more} more`), view.notes.slice(3).map((text) => quiet(text))),
    view.timeline && timelineCard(row, view),
    view.events?.length > view.moments?.length && eventTable(view),
    view.moments?.map((moment) => momentCard(row, view, moment)),
  ];
}

function summary() {
  const { thresholds, top } = data, flagged = whole(scored.filter((row) => row.flagged).length);
  const against = thresholds.length > 1 ? "their thresholds" : `the threshold of ${thresholds[0]?.toFixed(1)} bits`;
  return present([
    count(scored.length, "item"),
    thresholds.length ? `${flagged} above ${against}` : "no threshold",
    failed.length && `${whole(failed.length)} failed`,
    outliers.length && `${count(outliers.length, "odd picture")} in the reference`,
    top < scored.length && `pictures for the top ${whole(top)}`,
  ]).join(" · ");
}

const outlierFilter = outliers.length ? { "Odd in the reference": (row) => row.outlier } : {};
byId("legend").append(legend());
browse({
  summary: summary(),
  filters: { Flagged: (row) => row.flagged, Failed: (row) => row.failed, ...mistakeFilters(), ...outlierFilter },
  overview: data.evaluation && { name: "Evaluation", view: () => evaluationView(data.evaluation) },
  cells: (row) =>
    row.failed
      ? [html("span", { class: "alarm" }, "failed"), html("span", { class: "quiet wide" }, row.failed)]
      : row.outlier
      ? [html("span", { class: "alarm" }, "odd")]
      : [
          html("span", { class: row.flagged ? "alarm" : "quiet" }, `${row.flagged ? "▲ " : ""}${bits(row.score)}`),
          bar(row.score / longest, row.threshold === null ? null : row.threshold / longest, row.flagged),
        ],
  view: itemView,
});
