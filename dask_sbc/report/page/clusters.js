// The view of `cluster`. A row is a cluster with its `members`, the most typical first, or the items like no other.
const rows = data.rows.filter((row) => row.members), clusters = rows.filter((row) => row.cluster >= 0);
const itemsIn = (some) => some.reduce((sum, row) => sum + row.members.length, 0);
const aloneCount = itemsIn(rows) - itemsIn(clusters);
const answer = `${count(itemsIn(clusters), "item")} in ${count(clusters.length, "cluster")}${aloneCount ? `, and ${whole(aloneCount)} like no other` : ""}`;
const TERMS = {
  Cluster: "Items that can be built from large pieces of each other. Between videos only what moves counts.",
  Typicality: "How strongly an item is tied to the others of its cluster, as a share of the most typical member's ties.",
};
const typicalityOf = (member) => member.cluster >= 0 && `typicality ${member.typicality.toFixed(2)}`;

// `caption` gives the title and the further text of each member's picture.
async function picturesOf(members, caption) {
  const previews = await loadAll(members.map(({ key }) => key)), excerpted = previews.find((preview) => preview?.excerpts);
  return [
    notesOf(previews),
    gallery(members.map((member, place) => figure(previewFrame(previews[place]), ...caption(member, place)))),
    excerpted && quiet(`Long ones play as ${excerptText(excerpted)}.`),
  ];
}

async function clusterView({ name, cluster, members }) {
  const pictured = members.filter(({ key }) => key), rest = members.slice(pictured.length), isCluster = cluster >= 0;
  const line = (member) => html("tr", {}, html("td", {}, member.item), html("td", {}, typicalityOf(member)));
  return [
    html("h2", {}, `${name}: ${count(members.length, "item")}`),
    !isCluster && quiet("Each of these shares no large piece with any other item. In the table their cluster is -1."),
    !pictured.length && note(`Pictures were made for the first ${count(data.top, "cluster")}.`),
    pictured.length &&
      card(isCluster && html("h3", {}, "The most typical first"), await picturesOf(pictured, (member) => [member.item, typicalityOf(member)])),
    rest.length && card(html("h3", {}, pictured.length ? `${whole(rest.length)} more` : "Members"), html("table", {}, html("tbody", {}, rest.map(line)))),
    isCluster && glossary(TERMS),
  ];
}

async function overviewView() {
  const pictured = clusters.filter(({ members }) => members[0].key), failures = data.rows.length - rows.length;
  const link = ({ name }) => html("a", { href: `#${encodeURIComponent(name)}` }, name);
  const caption = (member, place) => [link(pictured[place]), `${count(pictured[place].members.length, "item")}, such as ${member.item}`];
  return [
    html("h2", {}, answer),
    failures && html("p", { class: "alarm" }, `${count(failures, "item")} could not be read. The list gives the cause for each.`),
    pictured.length && card(html("h3", {}, "The most typical of each"), await picturesOf(pictured.map(({ members }) => members[0]), caption)),
    glossary(TERMS),
  ];
}

browseSearched({
  summary: answer,
  filters: {},
  cells: ({ members }) => [
    html("span", { class: "quiet" }, count(members.length, "item")),
    html("span", { class: "quiet wide clipped" }, members.slice(0, 3).map(({ item }) => item).join(", ")),
  ],
  names: (row) => row.members.map(({ item }) => item),
  view: clusterView,
  overview: { name: "All clusters", view: overviewView },
  doubt: "It is in no cluster. Mend or replace the file, and run the command again.",
});
