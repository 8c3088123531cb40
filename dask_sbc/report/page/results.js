// The report of `score`.
const scored = data.rows.filter((row) => !row.failed && !row.outlier && !row.catches);
const failed = data.rows.filter((row) => row.failed), outliers = data.rows.filter((row) => row.outlier);
const longest = scored.reduce((most, row) => Math.max(most, row.score, 1.05 * (row.threshold ?? 0)), 1);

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
    const why = row.self ? "It was composed from itself" : "The reference is too small for calibration";
    return html("p", {}, `${score}. ${why}, so there is no threshold.`);
  }
  const word = html("strong", { class: row.flagged ? "alarm" : "" }, row.flagged ? "Flagged. " : "Not flagged. ");
  const events = row.events.length ? ` ${count(row.events.length, eventNoun(row))}.` : "";
  return html("p", {}, word, `${score}, against a threshold of ${bits(row.threshold)}${data.ruled ? " where no rule says otherwise" : ""}.${events}`);
}

function timelineCard(row, view) {
  const show = (event) => byId(event.id).scrollIntoView();
  const jump = (event) => html("button", { onclick: () => show(event) }, `${clock(event.start_seconds)} ${reason(event, true)[0]}`, tagsOf(event));
  const strip = view.strip.map((still) => figure(frame(still), null, clock(still.seconds)));
  const section = card(
    timeline(row, view.timeline, show),
    row.events.length && html("div", { class: "jumps" }, row.events.map(jump)),
    strip.length && html("div", { class: "panels strip" }, strip),
  );
  section.style.setProperty("--aspect", view.size[1] / view.size[0]);
  return section;
}

const OUTLIER_ADVICE = {
  video: "A reference of under ten minutes takes all that it shows for normal: if this is an incident, fit it again without it. A longer one takes for normal only what recurs.",
  picture: "If it shows a defect, similar defects will pass as normal. Fit the reference again without it.",
};

async function outlierView(row) {
  const view = await load(row.key);
  const why = `Held out of the reference, it scores ${bits(row.score)} bits, far above the rest.`;
  const panels = html("div", { class: "panels compared" }, figure(frame(view), "In the reference"));
  const text = html("p", {}, `${why} ${OUTLIER_ADVICE[row.video ? "video" : "picture"]}`);
  return [html("div", {}, html("h2", {}, row.name), text), view.notes.map(note), view.picture && card(panels, view.clip && player(panels, view))];
}

// The smallest object that is found at each place is drawn there, at its size.
async function catchesView(row) {
  const view = await load(row.key), [smallest, sentence] = row.catches, picture = frame(view);
  const [height, width] = view.size ?? [1, 1], shorter = Math.min(height, width);
  const box = (side, y, x) => {
    const [down, across] = side ? [(side * shorter) / height, (side * shorter) / width] : [1 / smallest.length, 1 / smallest[0].length];
    const top = (y + 0.5) / smallest.length - down / 2, left = (x + 0.5) / smallest[0].length - across / 2;
    const place = `inset: ${[top, 1 - left - across, 1 - top - down, left].map(percent).join(" ")}`;
    return html("div", side ? { class: "outline", style: place } : { class: "blind", style: place }, side ? null : "blind");
  };
  if (view.picture) picture.append(...smallest.flatMap((sides, y) => sides.map((side, x) => box(side, y, x))));
  const caption = "Each square is the smallest test object that raised an event there, by its appearance alone. It had half or twice the brightness of what it hid, and stayed for 3 s. Smaller things are often found too, if they move oddly or stay longer.";
  const text = html("p", {}, `${sentence[0].toUpperCase()}${sentence.slice(1)}.`);
  return [html("div", {}, html("h2", {}, row.name), text), view.notes.map(note), card(figure(picture, null, caption))];
}

const TOO_SMALL = {
  event: "It rose above the threshold too briefly to count as an event.",
  finding: "Too little of it is above the threshold to count as a finding.",
};

async function itemView(row) {
  if (row.outlier) return outlierView(row);
  if (row.catches) return catchesView(row);
  const title = html("h2", {}, row.name);
  if (row.failed) return [title, note(`This item could not be scored: ${row.failed}`)];
  const evidence = quiet(`Global evidence score (GES): ${whole(row.ges[0])} to ${whole(row.ges[1])} bits.`);
  const head = [
    html("div", {}, title, verdict(row), labelText(row), evidence),
    row.failure && note(`This result is from an earlier run. The latest failed: ${row.failure}`),
    row.flagged && !row.unfinished && !row.events.some((event) => event.current) && note(TOO_SMALL[eventNoun(row)]),
    row.flagged && row.unfinished && note(`Scoring stopped before its ${eventNoun(row)}s were found. Run it again.`),
    note(row.loss),
  ];
  const advice = row.flagged ? "Without --top, report makes them for all flagged items." : `To get them for every item, use --top ${scored.length}.`;
  const view = row.key ? await load(row.key) : { notes: [`No pictures were made for this item. ${advice}`] };
  const others = view.moments?.filter((moment) => !row.events.some((event) => event.id === moment.event));
  return [
    head,
    viewNotes(row, view),
    view.timeline && timelineCard(row, view),
    row.events.map((event) => eventCard(row, view, event)),
    others?.map((moment) => momentCard(row, view, moment, null, moment.event === null ? "The peak" : "From an earlier report")),
    view.earlier?.map((moment) => momentCard(row, view, moment, null, "From an earlier report")),
  ];
}

function summary() {
  const { thresholds } = data, pictured = scored.filter((row) => row.key).length;
  const flagged = whole(scored.filter((row) => row.flagged).length);
  const against = thresholds.length > 1 ? "their thresholds" : `the threshold of ${thresholds[0]?.toFixed(1)} bits`;
  return present([
    count(scored.length, "item"),
    data.ruled ? `${flagged} flagged, with rules` : thresholds.length ? `${flagged} above ${against}` : "no threshold",
    failed.length && `${whole(failed.length)} failed`,
    outliers.length && `${count(outliers.length, "outlier")} in the reference`,
    pictured < scored.length && `pictures for ${whole(pictured)}`,
  ]).join(" · ");
}

function acceptedTag({ events }) {
  const accepted = events.filter((event) => event.accepted).length;
  return accepted && tag(accepted === events.length ? "accepted" : `${accepted} of ${events.length} accepted`);
}

const ifAny = (label, test) => (data.rows.some(test) ? { [label]: test } : {});
byId("legend").append(legend());
browse({
  summary: summary(),
  filters: {
    Flagged: (row) => row.flagged,
    ...ifAny("New", (row) => row.new),
    ...ifAny("New and flagged", (row) => row.new && row.flagged),
    ...ifAny("Accepted", (row) => row.events?.some((event) => event.accepted)),
    Failed: (row) => row.failed || row.failure,
    ...mistakeFilters(),
    ...ifAny("Reference outliers", (row) => row.outlier),
  },
  menus: { Kind: kindMenu() },
  names: searchable,
  parts: (row) => (row.events ?? []).map((event) => event.id),
  overview: data.evaluation && { name: "Evaluation", view: () => evaluationView(data.evaluation) },
  cells: (row) =>
    row.failed
      ? [html("span", { class: "alarm" }, "failed"), html("span", { class: "quiet wide" }, row.failed)]
      : row.catches
      ? []
      : row.outlier
      ? [html("span", { class: "alarm" }, "outlier")]
      : [
          html("span", { class: row.flagged ? "alarm" : "quiet" }, `${row.flagged ? "▲ " : ""}${bits(row.score)}`, row.new && tag("new"), acceptedTag(row)),
          bar(row.score / longest, row.threshold === null ? null : row.threshold / longest, row.flagged),
        ],
  view: itemView,
});
