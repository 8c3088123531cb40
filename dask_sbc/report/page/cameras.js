// All events of several cameras. Each row has one event or one failure, and its pictures are in its camera's report.
const eventRows = data.rows.filter((row) => row.events), cameras = Object.keys(data.cameras);
const fresh = eventRows.filter((row) => row.events[0].new), failures = data.rows.length - eventRows.length;

const viewOf = async (row) => (row.key ? load(row.key, `${row.folder}/report`) : { notes: ["For its pictures, run report without --top."] });

async function cameraView(row) {
  const [event] = row.events ?? [];
  const href = `${row.folder}/report.html#${encodeURIComponent(event?.id ?? row.item.toWellFormed())}`;
  const head = html("div", {}, html("h2", {}, row.name), html("a", { href }, `Open in the report of ${row.camera}`));
  if (!event) return [head, note(`This item could not be scored: ${row.failed}`)];
  const view = await viewOf(row);
  const partCard = async (part) => eventCard({ ...part, accept: null }, await viewOf(part), part.events[0]);
  return [head, viewNotes(row, view), eventCard(row, view, event), await Promise.all(row.parts.map(partCard))];
}

function cameraCells({ failed, events: [event] = [], video }) {
  if (failed) return [html("span", { class: "alarm" }, "failed"), html("span", { class: "quiet wide" }, failed)];
  const when = timeText(event) || (video && `${clock(event.start_seconds)} into the file`);
  return [
    html("span", { class: event.accepted ? "quiet" : "alarm" }, bits(event.highest)),
    html("span", { class: "quiet wide" }, present([when, reason(event, video)[0]]).join(" · "), tagsOf(event)),
  ];
}

const cameraLink = ([name, folder]) => html("a", { href: `${folder}/report.html` }, name);
byId("legend").append(html("div", { class: "names" }, "Reports:", Object.entries(data.cameras).map(cameraLink)));
browse({
  summary: present([
    `${count(eventRows.length, "event")} of ${count(cameras.length, "camera")}`,
    eventRows.some((row) => row.events[0].start_time) && "the latest first",
    failures && `${whole(failures)} failed`,
  ]).join(" · "),
  filters: {
    ...(fresh.length && { New: (row) => row.events?.[0].new }),
    "Not accepted": (row) => row.events && !row.events[0].accepted,
    Failed: (row) => row.failed,
  },
  menus: { Camera: { options: cameras, has: (row, camera) => row.camera === camera }, Kind: kindMenu() },
  names: searchable,
  overview: Object.values(data.periods).some((own) => own.length) ? { name: "Day by day", view: daysView } : undefined,
  cells: cameraCells,
  view: (row) => (row.item ? cameraView(row) : [html("h2", {}, row.name), note(row.failed)]),
  parts: (row) => (row.events ?? []).map((event) => event.id),
  empty: "No camera has an event.",
});
