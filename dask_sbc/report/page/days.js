// A day at a glance: for each day and camera, when footage was scored, and a thumbnail of each event.
const DAYS_AT_ONCE = 7, THUMBNAILS = 24;
const dayOf = (time) => zoned(time).slice(0, 10);
const shareOfDay = (time) => zoned(time).slice(11, 19).split(":").reduce((sum, part) => 60 * sum + Number(part), 0) / 86400;

const duration = (seconds) => (seconds < 120 ? `${Math.round(seconds)} s` : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`);

// The parts of a camera's scored periods that lie in each day, as shares of it.
function periodsByDay(periods) {
  const days = new Map();
  for (const [start, end] of periods) {
    for (let time = start; time < end; time = Math.min(end, 900_000 * (Math.floor(time / 900_000) + 1))) {
      const day = dayOf(time), from = shareOfDay(time), until = from + Math.min(end - time, 900_000 - (time % 900_000)) / 86_400_000;
      if (!days.has(day)) days.set(day, []);
      const last = days.get(day).at(-1);
      if (last && Math.abs(last[1] - from) < 2 / 86400) last[1] = until;
      else days.get(day).push([from, until]);
    }
  }
  return days;
}

function thumbnail(row) {
  const [event] = row.events, caption = `${zoned(event.start_time).slice(11, 16)} ${reason(event, row.video)[0]}`;
  const link = html("a", { href: `#${encodeURIComponent(row.id.toWellFormed())}`, class: event.accepted ? "accepted" : "" }, figure(frame(null), null, caption));
  const strongest = row.parts.find((part) => part.events[0].peak_score === event.highest) ?? row;
  const show = (view) => {
    const moment = view.moments?.find((one) => one.event === strongest.events[0].id);
    if (moment?.query) link.firstChild.firstChild.replaceWith(frame({ picture: moment.query.picture, size: view.size }, moment.box));
  };
  viewOf(strongest).then(show);
  return link;
}

function dayLane(camera, periods, rows) {
  const across = (from, until) => `left: ${percent(from)}; width: ${percent(Math.min(until, 1) - from)}`;
  const mark = ({ id, events: [event], span }) => {
    const style = across(...span);
    return html("a", { href: `#${encodeURIComponent(id.toWellFormed())}`, class: event.accepted ? "accepted" : "", style, title: timeText(event) });
  };
  const scored = periods.reduce((sum, [from, until]) => sum + 86400 * (until - from), 0);
  const highest = rows.toSorted((one, other) => other.events[0].highest - one.events[0].highest).slice(0, THUMBNAILS);
  return html(
    "div",
    { class: "camera-day" },
    html("p", {}, html("strong", {}, camera), html("span", { class: "quiet" }, scored ? ` ${duration(scored)} scored, ${count(rows.length, "event")}` : " no footage was scored")),
    html("div", { class: "day" }, periods.map((period) => html("i", { style: across(...period) })), rows.map(mark)),
    rows.length && html("div", { class: "panels thumbnails" }, rows.filter((row) => highest.includes(row)).map(thumbnail)),
    rows.length > THUMBNAILS && quiet(`These are the ${THUMBNAILS} that score highest. The list has them all.`),
  );
}

function daysView() {
  const periods = Object.entries(data.periods).map(([camera, own]) => [camera, periodsByDay(own)]);
  const timed = data.rows.filter((row) => row.events?.[0].start_time).toReversed(), byDay = new Map();
  for (const row of timed) {
    const start = Date.parse(row.events[0].start_time), end = start + Math.max(1, 1000 * row.events[0].lasts);
    for (const [day, spans] of periodsByDay([[start, end]])) byDay.set(day, [...(byDay.get(day) ?? []), { ...row, span: [spans[0][0], spans.at(-1)[1]] }]);
  }
  const known = [...new Set([...byDay.keys(), ...periods.flatMap(([, days]) => [...days.keys()])])].sort().reverse();
  const hours = () => html("div", { class: "hours quiet" }, ["00", "03", "06", "09", "12", "15", "18", "21"].map((hour) => html("span", {}, `${hour}:00`)));
  const dayCard = (day, number) => {
    const missing = number && Math.round((Date.parse(known[number - 1]) - Date.parse(day)) / 86_400_000) - 1;
    const lanes = periods.map(([camera, days]) => dayLane(camera, days.get(day) ?? [], (byDay.get(day) ?? []).filter((row) => row.camera === camera)));
    const weekday = new Date(day).toLocaleDateString("en", { weekday: "long", timeZone: "UTC" });
    return [missing && note(`No footage was scored on the ${count(missing, "day")} between.`), card(html("h3", {}, `${weekday}, ${day}`), hours(), lanes)];
  };
  let shown = 0;
  const more = html("button", { onclick: () => more.before(...present(nextDays())) }, "Earlier days");
  function nextDays() {
    const cards = known.slice(shown, shown + DAYS_AT_ONCE).map((day, number) => dayCard(day, shown + number));
    more.hidden = (shown += DAYS_AT_ONCE) >= known.length;
    return cards;
  }
  const untimed = data.rows.filter((row) => row.events).length - timed.length;
  return [
    html("div", {}, html("h2", {}, "Day by day"), quiet(`Times are in ${zone}. Where a day is hatched, no footage was scored.`)),
    untimed && note(`${count(untimed, "event")} without a clock time can be found in the list. To date them, score with --name-time.`),
    nextDays(),
    more,
  ];
}
