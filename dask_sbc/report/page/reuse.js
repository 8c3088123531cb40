// The view of `reuse`: each span on two timelines of one scale, slid so that the copy lies over its source.
const spanRange = (span, side) => range(span[`${side}_start`], span[`${side}_end`]);
const spanCount = data.rows.reduce((sum, row) => sum + (row.matches?.length ?? 0), 0);

function alignedTimelines(row, span) {
  const offset = span.query_start - span.reference_start;
  const first = Math.min(0, offset), last = Math.max(row.seconds, offset + span.reference_seconds);
  const x = (time) => 80 + (920 * (time - first)) / (last - first);
  const block = (kind, start, end, y, height = 14) =>
    svg("rect", { class: kind, x: x(start), width: Math.max(2, x(end) - x(start)), y, height });
  const track = (label, side, shift, seconds, y, textY) => [
    svg("text", { y: y + 11 }, label),
    block("track", shift, shift + seconds, y),
    block("span", shift + span[`${side}_start`], shift + span[`${side}_end`], y),
    svg("text", { x: x(shift + seconds), y: textY, "text-anchor": "end" }, clock(seconds)),
    x(shift + seconds) - x(shift) > 90 && svg("text", { x: x(shift), y: textY }, clock(0)),
  ];
  return svg(
    "svg",
    { viewBox: "0 0 1000 84", role: "img", "aria-label": "The span in the query and in its source" },
    block("link", span.query_start, span.query_end, 32, 20),
    track("Query", "query", 0, row.seconds, 18, 12),
    track("Source", "reference", offset, span.reference_seconds, 52, 81),
  );
}

async function spanCard(row, span) {
  const [copy, source] = await Promise.all((span.keys ?? []).map((key) => load(key)));
  const origin = `${span.reference}, ${spanRange(span, "reference")}${span.mirrored ? ", mirrored" : ""}`;
  const pair = html(
    "div",
    { class: "panels pair" },
    figure(copy && frame(copy), "The query", spanRange(span, "query")),
    figure(source && frame({ ...source, mirrored: span.mirrored }), "Its source", origin),
  );
  return card(
    html("div", {}, html("h3", {}, `${spanRange(span, "query")}, from ${span.reference}`), quiet(`${whole(span.evidence)} bits of evidence`)),
    copy ? [...new Set([...copy.notes, ...source.notes])].map(note) : note(`Clips were made for the ${data.top} strongest spans.`),
    alignedTimelines(row, span),
    pair,
    copy?.clip && player(pair, copy),
  );
}

browseSearched({
  summary: `${count(spanCount, "reused span")} · ${count(data.rows.length, "query", "queries")}`,
  filters: { "With reuse": (row) => row.matches.length },
  cells: (row) => [
    html("span", { class: "quiet" }, row.matches.length ? count(row.matches.length, "span") : "none"),
    bar(row.matches.reduce((sum, span) => sum + span.query_end - span.query_start, 0) / row.seconds),
  ],
  view: async (row) => [
    html("h2", {}, row.name),
    !row.matches.length && quiet("No span of it was found in the reference."),
    await Promise.all(row.matches.map((span) => spanCard(row, span))),
  ],
});
