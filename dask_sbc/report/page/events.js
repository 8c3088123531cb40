// The card of one event, or of an item's peak. What is an event in a video is called a finding in a picture.
const bits = (value) => value.toFixed(1);
const during = (event) => `${clock(event.start_seconds)} to ${clock(event.end_seconds)}`;
const utcText = (event) => event.start_time && `${event.start_time.slice(0, 19).replace("T", " ")} UTC`;
const eventNoun = (row) => (row.video ? "event" : "finding");
const kindsOf = (row) => (row.events ?? []).map((event) => reason(event, row.video)[0]);
const kindMenu = () => ({
  options: [...new Set(data.rows.flatMap(kindsOf))].sort(),
  has: (row, kind) => kindsOf(row).includes(kind),
});
const tag = (text) => html("span", { class: "tag" }, text);
const tagsOf = (event) => [event.new && tag("new"), event.accepted && tag("accepted")];

function eventHead(row, event) {
  const [what, why] = reason(event, row.video);
  const title = row.video ? `Event ${event.number}, ${during(event)}: ${what}` : `Finding ${event.number}: ${what}`;
  const past = !event.current && "Found by an earlier scoring, and not by the latest";
  return html(
    "div",
    { class: "heading" },
    html("div", {}, html("h3", {}, title, tagsOf(event)), html("p", {}, why), quiet(present([utcText(event), event.id, past]).join(" · "))),
    tickBox(row, event),
  );
}

const UNKEPT = "Its maps and pieces were not kept. To see them, score it with --keep all.";
const UNCOMPARED = "Only the item's strongest are compared with the reference.";

function closestFigure(row, closest) {
  const searched = row.video ? "Closest normal footage" : "Closest good picture";
  const title = row.self ? "Elsewhere in this item" : closest && !closest.searched ? "Source of a neighbouring piece" : searched;
  return figure(frame(closest, closest?.box), title, closest ? originText(closest) : "No piece was found.");
}

function momentPanels(row, view, moment, event) {
  const at = moment.seconds === null ? "" : ` at ${clock(moment.seconds)}`;
  const kept = moment.kept && ", in the colours of an earlier report";
  const panels = html(
    "div",
    { class: view.size[0] > 1.3 * view.size[1] ? "panels compared tall" : "panels compared" },
    figure(frame(moment.overlay), "What is unexplained", `${bits(moment.score)} bits${at}`, kept),
    figure(frame(moment.query, moment.box), "This item", event && placeText([event.x0, event.y0, event.x1, event.y1])),
    moment.rebuilt && closestFigure(row, moment.closest),
  );
  return [
    html("div", { class: "playing" }, panels, moment.clip && player(panels, moment.clip, row.pauses)),
    moment.rebuilt ? rebuiltPanels(moment.rebuilt, view.size, moment.box) : quiet(moment.unkept ? UNKEPT : UNCOMPARED),
  ];
}

function momentCard(row, view, moment, event, title) {
  const section = card(event ? eventHead(row, event) : html("h3", {}, title), moment && momentPanels(row, view, moment, event));
  if (event) section.id = event.id;
  if (view.size) section.style.setProperty("--aspect", view.size[1] / view.size[0]);
  return section;
}

const eventCard = (row, view, event) => momentCard(row, view, view.moments?.find((moment) => moment.event === event.id), event);

function viewNotes(row, view) {
  const more = view.notes.length - 3, hasPictures = [view.moments, view.earlier].flat().some((moment) => moment?.query);
  return [
    hasPictures && note(row.note),
    view.stands_in && note("These pictures are from an earlier report."),
    view.notes.slice(0, 3).map(note),
    more > 0 && html("details", {}, html("summary", {}, `${more} more`), view.notes.slice(3).map((text) => quiet(text))),
  ];
}
