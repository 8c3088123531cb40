// The view of `duplicates`. A row is a group, with `members` and `pairs`, or one pair that is in no group.
const groups = data.rows.filter((row) => row.members), partRows = data.rows.filter((row) => row.pairs && !row.members);
const failures = data.rows.length - groups.length - partRows.length;
const members = groups.flatMap((row) => row.members), spare = members.filter(({ keep }) => !keep);
const keptOf = (row) => row.members.filter(({ keep }) => keep);
const isUnclear = (row) => row.members && keptOf(row).length > 1;
const isPatched = (row) => !row.members && row.pairs[0].relation === "patched";
const patchedCount = partRows.filter(isPatched).length;
const CARDS_AT_ONCE = 20;
// Only all of it is called 100%.
const shareText = (share) => (share > 0 && share < 0.01 ? "under 1%" : `${Math.min(Math.round(100 * share), share < 0.9995 ? 99 : 100)}%`);
const bytesText = (bytes, power = Math.min(4, Math.floor(Math.log10(bytes) / 3))) =>
  `${Number((bytes / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
const factsOf = ({ width, height, seconds, bytes, codec, modified }) =>
  [[`${width} × ${height}`, seconds !== null && clock(seconds), bytes && bytesText(bytes), codec], [modified]].map((facts) =>
    html("div", {}, present(facts).join(", ")),
  );
const RELATIONS = {
  identical: "The files are identical, byte for byte",
  copy: "One is a copy of the other",
  altered: "A copy with other tones, a logo, mirroring or another speed",
  patched: "Alike but for a corner or edge",
};
const TERMS = {
  Share: "How much of one item the other holds: of its length for videos, and of its area for pictures.",
  "Best to keep":
    "It has all the footage of the others, at least their real detail, bit rate and sound, and is not newer. " +
    "Where these signs disagree, or a copy was altered, none is recommended.",
  Evidence: EVIDENCE,
};

async function pairCard(pair) {
  const side = (title, name, start, end, seconds) => ({ title, name, start, end, seconds });
  const share = (value, name, other) => html("div", { class: "share" }, html("p", {}, `${shareText(value)} of ${name} is in ${other}`), bar(value));
  const evidence = present([RELATIONS[pair.relation], pair.evidence !== null && `${whole(pair.evidence)} bits of evidence`]).join(" · ");
  return card(
    html("div", {}, html("h3", {}, `${pair.item} and ${pair.other}`), quiet(evidence)),
    html("div", { class: "panels pair" }, share(pair.share, pair.item, pair.other), share(pair.other_share, pair.other, pair.item)),
    await sideBySide(
      side("First", pair.item, pair.start, pair.end, pair.seconds),
      side("Second", pair.other, pair.other_start, pair.other_end, pair.other_seconds),
      pair,
    ),
  );
}

// A large group has very many pairs, so their cards are made on demand.
async function pairCards(pairs) {
  const rest = pairs.slice(CARDS_AT_ONCE);
  const more = html("button", {}, `Show more pairs (${whole(rest.length)} left)`);
  more.onclick = async () => {
    more.disabled = true;
    more.replaceWith(...present(await pairCards(rest)));
  };
  return [await Promise.all(pairs.slice(0, CARDS_AT_ONCE).map(pairCard)), rest.length && more];
}

async function membersCard(row) {
  const { members } = row;
  const previews = await loadAll(members.map(({ key }) => key)), excerpted = previews.find((preview) => preview?.excerpts);
  const advice = ({ keep, replaced_by }) =>
    keep ? !isUnclear(row) && html("span", { class: "tag" }, "best to keep") : `Can be deleted: ${replaced_by} holds all of it`;
  return card(
    isUnclear(row) && note(`It is not clear which is best, so none is recommended. Compare ${keptOf(row).map(({ item }) => item).join(" and ")} yourself.`),
    notesOf(previews),
    gallery(members.map((member, place) => figure(previewFrame(previews[place]), member.item, factsOf(member), advice(member)))),
    excerpted && quiet(`Long ones play as ${excerptText(excerpted)}.`),
  );
}

async function rowView(row) {
  const isPictured = row.members ? row.members[0].key : row.pairs[0].keys;
  const lacksSome = row.members?.some(({ key }) => !key) || row.pairs.some(({ keys }) => !keys);
  return [
    html("h2", {}, row.members ? `Group ${row.group}: ${count(row.members.length, "copy", "copies")}` : isPatched(row) ? "These differ in one place" : "These only share a part"),
    isPatched(row) && note("They are not counted as duplicates. The difference may be a logo or caption, or something that only one of two shots caught."),
    !row.members && !isPatched(row) && quiet("They are not duplicates: keep both. They may have an intro in common, or one may quote the other."),
    !isPictured && note(`Pictures were made for the first ${count(data.top, row.members ? "group" : "such pair")}.`),
    isPictured && lacksSome && note("This group is large, and pictures were made only for its first members and pairs."),
    row.members && (await membersCard(row)),
    await pairCards(row.pairs),
    glossary(TERMS),
  ];
}

function answerView() {
  const searched = `${count(data.searched, "item")} searched`;
  const spareBytes = spare.reduce((sum, { bytes }) => sum + bytes, 0), unclear = groups.filter(isUnclear).length;
  const answer = groups.length ? `${count(groups.length, "group")} of duplicates` : `No duplicates${failures ? " among the items that were searched" : ""}`;
  const detail = groups.length
    ? `Of the ${searched}, ${whole(members.length)} have a duplicate, and ${whole(spare.length)} of those can be deleted${spareBytes ? `, which frees ${bytesText(spareBytes)}` : ""}.`
    : data.searched > 1
      ? `Of the ${searched}, none is a copy of another.`
      : `With ${searched}, there was nothing to compare.`;
  const failed = data.rows.filter((row) => "failure" in row), listed = failed.slice(0, CARDS_AT_ONCE);
  return [
    html("h2", {}, answer),
    html("p", {}, detail),
    unclear && html("p", {}, `In ${count(unclear, "group")} it is not clear which is best to keep.`),
    patchedCount && html("p", {}, `${count(patchedCount, "pair of pictures differs", "pairs of pictures differ")} only in a corner or along an edge, as by a logo.`),
    data.parts > patchedCount && html("p", {}, `${count(data.parts - patchedCount, "pair shares", "pairs share")} only a part, such as an intro.`),
    data.parts > partRows.length && note(`The list has only the ${whole(partRows.length)} such pairs that share the most.`),
    failures &&
      html(
        "section",
        { class: "card failure" },
        html("h3", { class: "alarm" }, `${count(failures, "item")} not searched`),
        html("dl", {}, listed.map((row) => [html("dt", {}, row.name), html("dd", {}, row.failure)])),
        failures > listed.length && quiet(`The list has ${whole(failures - listed.length)} more.`),
      ),
  ];
}

const namesIn = (row) => row.members?.map(({ item }) => item) ?? [row.pairs[0].item, row.pairs[0].other];

browseSearched({
  summary: `${groups.length ? `${count(groups.length, "group")} of duplicates` : "no duplicates"} · ${count(data.searched, "item")} searched`,
  filters: { Duplicates: (row) => row.members, Unclear: isUnclear, "Differ in one place": isPatched, "Share a part": (row) => !row.members && !isPatched(row) },
  cells: (row) => [
    html("span", { class: "quiet" }, row.members ? count(row.members.length, "copy", "copies") : isPatched(row) ? "differs" : "shares a part"),
    html("span", { class: "quiet wide clipped" }, `${row.members ? "and" : "with"} ${namesIn(row).slice(1).join(", ")}`),
  ],
  names: namesIn,
  view: rowView,
  overview: { name: "Summary", view: answerView },
  doubt: "It may or may not have a duplicate. Repair or replace the file, and search again.",
});
