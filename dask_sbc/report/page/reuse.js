// The view of `reuse`: each query's copied spans, and each of those beside its source.
const searchedRows = data.rows.filter((row) => row.matches);
const queryRange = (span) => range(span.query_start, span.query_end);
const sourcesOf = (spans) => [...new Set(spans.map((span) => span.reference))];

// Spans that follow each other overlap a little, since their ends are not exact.
function sharesFootage(one, other) {
  const length = (span) => span.query_end - span.query_start;
  const shared = Math.min(one.query_end, other.query_end) - Math.max(one.query_start, other.query_start);
  return one !== other && shared > Math.min(1, length(one) / 2, length(other) / 2);
}
const hasSeveralSources = ({ matches }) => matches.some((span) => matches.some((other) => sharesFootage(span, other)));

// Footage with several sources counts once. The spans are in order of their starts.
function copiedSeconds({ matches }) {
  let sum = 0, reached = 0;
  for (const { query_start, query_end } of matches) {
    sum += Math.max(0, query_end - Math.max(reached, query_start));
    reached = Math.max(reached, query_end);
  }
  return sum;
}

const spanId = (row, span) => `span-${row.matches.indexOf(span)}`;
const jumpTo = (row, span) => () => byId(spanId(row, span)).scrollIntoView();

// The query's timeline once for each source, so that spans with several sources lie one above the other.
function sourceLanes(row) {
  const block = (span) =>
    html("button", {
      style: `left: ${percent(span.query_start / row.seconds)}; width: ${percent((span.query_end - span.query_start) / row.seconds)}`,
      title: queryRange(span),
      onclick: jumpTo(row, span),
    });
  const lane = (name) => [html("span", {}, name), html("div", { class: "lane" }, row.matches.filter((span) => span.reference === name).map(block))];
  const ends = html("div", { class: "heading quiet" }, html("span", {}, clock(0)), html("span", {}, clock(row.seconds)));
  return card(
    html("h3", {}, `${clock(copiedSeconds(row))} of its ${clock(row.seconds)} was found in ${count(sourcesOf(row.matches).length, "item")}`),
    html("div", { class: "lanes" }, sourcesOf(row.matches).map(lane), html("span"), ends),
  );
}

async function spanCard(row, span) {
  const side = (title, kind, seconds) => ({ title, name: span[kind], start: span[`${kind}_start`], end: span[`${kind}_end`], seconds });
  const others = row.matches.filter((other) => sharesFootage(span, other));
  const jump = (other) => html("button", { onclick: jumpTo(row, other) }, `${other.reference}, ${range(other.reference_start, other.reference_end)}`);
  return html(
    "section",
    { class: "card", id: spanId(row, span) },
    html("div", {}, html("h3", {}, `${queryRange(span)}, from ${span.reference}`), quiet(`${whole(span.evidence)} bits of evidence`)),
    others.length &&
      html("div", { class: "jumps several" }, html("strong", {}, `This footage has ${others.length + 1} sources. It is also in`), others.map(jump)),
    !span.keys && note(`Clips were made for the ${data.top} strongest spans.`),
    await sideBySide(side("Query", "query", row.seconds), side("Source", "reference", span.reference_seconds), span),
  );
}

const TERMS = {
  Evidence: EVIDENCE,
  Sources: "Footage that the reference holds more than once is listed for each place. The search cannot tell which came first.",
};

browseSearched({
  summary: `${count(searchedRows.flatMap((row) => row.matches).length, "reused span")} · ${count(searchedRows.length, "query", "queries")} searched`,
  filters: { "With reuse": (row) => row.matches.length, "Several sources": hasSeveralSources },
  cells: (row) => [
    html("span", { class: "quiet" }, row.matches.length ? count(row.matches.length, "span") : data.unread ? "not known" : "none"),
    row.matches.length && html("span", { class: "quiet wide clipped" }, sourcesOf(row.matches).join(", ")),
    bar(copiedSeconds(row) / row.seconds),
  ],
  names: (row) => sourcesOf(row.matches),
  view: async (row) => [
    html("h2", {}, row.name),
    data.unread && note(`${count(data.unread, "item")} of the reference could not be read, and this query may hold copies from there.`),
    row.matches.length
      ? [row.matches.length > 1 && sourceLanes(row), await Promise.all(row.matches.map((span) => spanCard(row, span))), glossary(TERMS)]
      : quiet(`It was searched, and no span of it was found in ${data.unread ? "the rest of " : ""}the reference.`),
  ],
  doubt: "Copies in it, or of it, cannot be found. Repair or replace the file, and search again.",
});
