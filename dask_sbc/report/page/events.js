// The card of one event, or of an item's peak. What is an event in a video is called a finding in a picture.

// A title and an explanation for each channel and camera fault. Any other kind is shown under its own name.
const REASONS = {
  composition: ["Unfamiliar", "Nothing in the reference looks or moves like this."],
  speed: ["Too fast", "Something moves faster than things do at this place in the reference."],
  movement: ["Movement", "Something moves where and when a rule asks for any movement."],
  place: ["Out of place", "Something passes where nothing passes in the reference."],
  still: ["Left, taken or lying still", "For many seconds this place has looked as it never does in the reference."],
  appearance: ["New at this place", "For some seconds, or over a large area, this place looks as it does not in the reference."],
  flicker: ["Flickering", "This place keeps changing in a way that it does not in the reference."],
  hour: ["At an odd hour", "Something passes at an hour when this place is empty in the reference."],
  covered: ["Camera covered", "Much of the picture has gone blank. No other event is raised while this lasts."],
  frozen: ["Camera frozen", "The picture has stopped changing, as it never does in the reference."],
  defocused: ["Camera out of focus", "The picture has lost its fine detail. No other event is raised while this lasts."],
  moved: ["Camera moved", "The camera no longer points as in the reference. No other event is raised while this lasts."],
};
const PICTURE_REASONS = {
  composition: ["Unfamiliar", "No good picture has anything that looks like this."],
  pretrained: ["Unfamiliar", "To the pretrained network, no good picture has anything that looks like this."],
  place: ["Missing or misplaced", "No good picture looks like this at this place."],
};
function reason(event, isVideo) {
  const known = isVideo ? REASONS : PICTURE_REASONS, name = event.fault || event.kind;
  if (Object.hasOwn(known, name)) return known[name];
  if (event.fault) return [`Camera fault: ${name}`, "Something is wrong with the camera."];
  return [name, `The channel “${name}” finds this unusual, compared with the reference.`];
}

const bits = (value) => value.toFixed(1);
const during = (event) => `${clock(event.start_seconds)} to ${clock(event.start_seconds + event.lasts)}`;
const zone = data.zone ?? Intl.DateTimeFormat().resolvedOptions().timeZone;
const inZone = new Intl.DateTimeFormat("sv", { timeZone: zone, dateStyle: "short", timeStyle: "long" }); // as in ISO 8601
const zoned = (time) => inZone.format(new Date(time));
const timeText = (event) => event.start_time && zoned(event.start_time);
const searchable = (row) => (row.events ?? []).flatMap((event) => present([event.id, timeText(event), event.rule]));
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
  const later = !row.camera && event.later.map((id) => [" ", html("a", { href: `#${id}` }, id)]);
  const goesOn = event.later.length && html("p", {}, `It goes on in later files, and reaches ${bits(event.highest)} bits. Its strongest parts there${later ? ":" : " follow."}`, later);
  return html(
    "div",
    { class: "heading" },
    html("div", {}, html("h3", {}, title, tagsOf(event)), html("p", {}, why), goesOn, quiet(present([row.camera ?? data.camera, row.item ?? row.name, timeText(event), event.id, event.rule && `rule “${event.rule}”`, past, event.continues && `Goes on from ${event.continues}, in an earlier file`]).join(" · "))),
    tickBox(row, event),
  );
}

const UNKEPT = "Its maps and pieces were not kept. To see them, score it with --keep all --again.";
const UNCOMPARED = "Only this item's highest-scoring events are compared with the reference.";

function closestFigure(row, closest) {
  const searched = row.video ? "Closest normal footage" : "Closest good picture";
  const title = row.self ? "Elsewhere in this item" : closest && !closest.searched ? "Source of the nearest piece" : searched;
  return figure(frame(closest, closest?.box), title, closest ? originText(closest) : "No piece was found.");
}

function momentPanels(row, view, moment, event) {
  const at = moment.seconds === null ? "" : ` at ${clock(moment.seconds)}`;
  const score = event?.kind === "movement" ? "Raised by movement alone" : `${bits(moment.score)} bits${event?.current === false ? " in an earlier scoring" : ""}`;
  const kept = moment.kept && ", in the colours of an earlier report";
  const panels = html(
    "div",
    { class: view.size[0] > 1.3 * view.size[1] ? "panels compared tall" : "panels compared" },
    figure(frame(moment.overlay), "What is unexplained", `${score}${at}`, kept),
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

// Ticking false alarms, and the commands that accept them. `row.accept` has the results, the reference, and the
// path from the one to the other.
const tickKey = (row, event) => `${row.accept?.[0]} ${event.id} ${event.accepted}`, wasTicked = new Set(remembered("ticks"));
const ticked = new Map(
  data.rows.flatMap((row) => (row.events ?? []).map((event) => [tickKey(row, event), { row, event }])).filter(([key]) => wasTicked.has(key)),
);
const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);

// A page that was copied with its results must not offer to change the originals.
function storesOf(row) {
  const [results, reference, between] = row.accept;
  const path = location.protocol === "file:" ? location.pathname : "";
  const here = unquoted(path).replace(/\/[^/]*$/, "");
  const folder = row.camera ? `${here}/${row.camera}` : here;
  return !path || folder === results || results.includes("://") ? [results, reference] : [folder, `${folder}/${between}`];
}

function tickBox(row, event) {
  if (!row.accept || !(event.accepted || event.acceptable)) return null;
  const key = tickKey(row, event);
  const onchange = () => (box.checked ? ticked.set(key, { row, event }) : ticked.delete(key), showCommands());
  const box = html("input", { type: "checkbox", onchange });
  box.checked = ticked.has(key);
  return html("label", { class: "tick" }, box, event.accepted ? " Undo its acceptance" : " False alarm");
}

function showCommands() {
  const groups = new Map();
  for (const { row, event } of ticked.values()) {
    const [results, reference] = storesOf(row).map(shellWord), ending = `--reference ${reference}${event.accepted ? " --undo" : ""}`;
    const key = JSON.stringify([results, ending]);
    if (!groups.has(key)) groups.set(key, { results, ending, ids: [] });
    groups.get(key).ids.push(event.id);
  }
  const commands = [...groups.values()].map(({ results, ending, ids }) => `dask-sbc accept ${results} ${ids.join(" ")} ${ending}`);
  const text = html("textarea", { readonly: "", rows: 2, "aria-label": "Command" }, commands.join("\n"));
  // Unlike navigator.clipboard, this also works on a page that is served over plain HTTP.
  const copy = (click) => (text.select(), (click.target.textContent = document.execCommand("copy") ? "Copied" : "Selected"));
  const clear = () => {
    ticked.clear();
    for (const box of document.querySelectorAll(".tick input")) box.checked = false;
    showCommands();
  };
  remembered("ticks", [...ticked.keys()]);
  byId("commands").hidden = !ticked.size;
  byId("commands").replaceChildren(
    html("span", {}, `${whole(ticked.size)} ticked. Nothing changes until you run this:`),
    html("button", { onclick: copy }, "Copy"),
    html("button", { onclick: clear }, "Clear"),
    text,
  );
}
showCommands();
