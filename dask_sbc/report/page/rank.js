// The view of `rank`: each query beside its matches.
const similarity = (match) => match.similarity?.toPrecision(3) ?? "–";

function matchFigure(match, preview) {
  const kind = match.reference_class && `class ${match.reference_class}`;
  const facts = present([`similarity ${similarity(match)}`, kind, match.mirrored && "mirrored"]);
  const evidence = html("div", {}, `GES ${whole(match.ges_lower)} to ${whole(match.ges_upper)} bits`);
  const picture = match.key && frame({ ...preview, mirrored: match.mirrored });
  return figure(picture, `${match.rank}. ${match.reference}`, facts.join(", "), evidence);
}

async function rankView(row) {
  const [own, ...previews] = await Promise.all([row, ...row.matches].map(({ key }) => key && load(key)));
  const [best, ...others] = row.matches.map((match, place) => matchFigure(match, previews[place]));
  const pair = html("div", { class: "panels pair" }, figure(row.key && frame(own), "The query", row.name), best);
  const gallery = html("div", { class: "panels gallery" }, others);
  for (const video of gallery.querySelectorAll("video")) {
    // Native controls would be mirrored along with the picture.
    Object.assign(video, { loop: true, tabIndex: 0, title: "Point to play" });
    video.onpointerenter = video.onfocus = () => video.play().catch(() => {});
    video.onpointerleave = video.onblur = () => video.pause();
  }
  return [
    html("h2", {}, row.name),
    !row.key && note(`Pictures were made for the first ${count(data.top, "query", "queries")}.`),
    !best && note("Nothing in the reference matches it."),
    [...new Set([own, ...previews].flatMap((preview) => preview?.notes ?? []))].map(note),
    card(pair, own?.clip && player(pair, { seconds: own.seconds })),
    others.length && card(html("h3", {}, "Further matches"), gallery),
  ];
}

browse({
  summary: `${count(data.rows.length, "query", "queries")}, with the reference items that compose each best`,
  filters: { "No match": (row) => !row.matches.length },
  cells: ({ matches: [best] }) => [
    html("span", { class: "quiet" }, best && similarity(best)),
    html("span", { class: "quiet wide" }, best ? best.reference : "no match"),
  ],
  view: rankView,
});
