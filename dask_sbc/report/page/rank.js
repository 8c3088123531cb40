// The view of `rank`: each query beside its matches.
const similarity = (match) => match.similarity?.toPrecision(3) ?? "–";
const TERMS = {
  Similarity:
    "How much of each item can be built from large pieces of the other, in bits for each small patch. Higher is more " +
    "alike, and 0 is nothing in common. Between videos only what moves counts. Compare it among one query's matches: " +
    "no value proves a copy.",
  GES:
    "The global evidence score: the bits of evidence that the whole query, background included, is made of pieces of " +
    "this item rather than by chance. It is given as a lower and an upper bound. It grows with the query's size and " +
    "length, and does not decide the order.",
  "Time and box": "Where in the item the match lies. The clip plays that part.",
};

function matchFigure(match, preview) {
  const kind = match.reference_class && `class ${match.reference_class}`;
  const facts = present([`similarity ${similarity(match)}`, kind, match.mirrored && "mirrored"]);
  const weak = match.ges_lower <= 0 && html("div", { class: "alarm" }, "Weak: its pieces explain no more than chance would.");
  const evidence = html("div", {}, `GES ${whole(match.ges_lower)} to ${whole(match.ges_upper)} bits`);
  const { reference_start: start, reference_end: end } = match;
  const time = start !== null && (end - start < 0.2 ? `at ${clock((start + end) / 2)}` : range(start, end));
  const place = match.x0 !== null && placeText([match.x0, match.y0, match.x1, match.y1].map(Math.round));
  const where = present([time, place]).map((text) => html("div", {}, text));
  return figure(previewFrame(preview, match.mirrored), `${match.rank}. ${match.reference}`, where, facts.join(", "), evidence, weak);
}

async function rankView(row) {
  const [own, ...previews] = await loadAll([row, ...row.matches].map(({ key }) => key));
  const [best, ...others] = row.matches.map((match, place) => matchFigure(match, previews[place]));
  // Similar items are not aligned in time, so each has a control of its own.
  const playing = (shown, preview) => shown && html("div", {}, shown, previewPlayer(shown, preview));
  const query = figure(previewFrame(own), "The query", row.name);
  const excerpted = previews.slice(1).find((preview) => preview?.excerpts);
  return [
    html("h2", {}, row.name),
    !row.key && note(`Pictures were made for the first ${count(data.top, "query", "queries")}.`),
    !best && note("Nothing in the reference matches it."),
    notesOf([own, ...previews]),
    card(html("div", { class: "panels pair" }, playing(query, own), playing(best, previews[0]))),
    others.length &&
      card(html("h3", {}, "Further matches"), gallery(others), excerpted && quiet(`Long ones play as ${excerptText(excerpted)}.`)),
    best && glossary(TERMS),
  ];
}

browseSearched({
  summary: `${count(data.rows.filter((row) => row.matches).length, "query", "queries")}, with the reference items that compose each best`,
  filters: { "No match": (row) => !row.matches.length },
  cells: ({ matches: [best] }) => [
    html("span", { class: "quiet" }, best && similarity(best), best?.ges_lower <= 0 && html("span", { class: "tag" }, "weak")),
    html("span", { class: "quiet wide" }, best ? best.reference : "no match"),
  ],
  names: (row) => row.matches.map((match) => match.reference),
  view: rankView,
  doubt: "Its matches are unknown. Repair or replace the file, and search again.",
});
