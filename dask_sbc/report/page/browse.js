// The list of items, its filters, and the address of the one that is shown.
//
// `filters` maps labels to tests of a row. `menus` maps labels to { options, has(row, option) }.
// `cells` fills a row of the list, and `view` makes its page. `parts` gives the ids in that page that an address may name.
// `names` gives further names by which the search finds a row.
// An `overview` has a `name` and a `view` of its own. It has a button above the list, and is shown first.
function browse({ summary, filters, menus = {}, cells, view, parts = () => [], names = () => [], overview, empty = "Nothing to list." }) {
  const PAGE = 200;
  const idOf = (row) => (row.id ?? row.name).toWellFormed();
  const address = (row) => `#${encodeURIComponent(idOf(row)).replaceAll("%2F", "/")}`;
  const choices = new Map(), more = html("button", { class: "more", onclick: () => extend() });
  let test = () => true, matching = [], chosen = null, buttons = new Map(), visits = 0, filter = "All", left = null;

  function visit(row) {
    const target = row === overview ? "#" : address(row);
    if (target !== (location.hash || "#")) history.pushState(null, "", target);
    choose(row, true);
  }

  async function choose(row, scroll, part) {
    buttons.get(chosen)?.removeAttribute("aria-current");
    if (overview && chosen === overview) left = { content: [...byId("view").children], top: byId("view").scrollTop, y: scrollY };
    chosen = row;
    byId("overview")?.setAttribute("aria-pressed", row === overview);
    if (data.rows.includes(row)) reveal(row);
    showPlace();
    const isBack = row === overview && left;
    const visitNumber = ++visits, content = isBack ? left.content : await (row.view ? row.view() : view(row));
    if (visitNumber !== visits) return;
    byId("view").replaceChildren(...present([content]));
    byId("view").scrollTop = isBack ? left.top : 0;
    if (isBack) scrollTo(0, left.y);
    else if (part) byId(part)?.scrollIntoView();
    else if (scroll) byId("pane").scrollIntoView({ block: "start" }); // on a phone it lies below the list
  }

  function reveal(row) {
    if (!matching.includes(row)) {
      byId("search").value = "";
      for (const menu of choices.keys()) menu.value = "";
      byId("filters").firstChild.click();
    }
    while (!buttons.has(row)) extend();
    const button = buttons.get(row), rows = byId("rows");
    button.setAttribute("aria-current", "true");
    const top = button.offsetTop - rows.scrollTop;
    if (top < 0 || top + button.offsetHeight > rows.clientHeight) {
      rows.scrollTop = button.offsetTop - (rows.clientHeight - button.offsetHeight) / 2;
    }
  }

  const neighbour = (step) => matching[matching.indexOf(chosen) + step];
  function showPlace() {
    const place = matching.indexOf(chosen) + 1;
    byId("place").textContent = place ? `${whole(place)} of ${whole(matching.length)}` : "";
    byId("previous").disabled = !neighbour(-1);
    byId("next").disabled = !neighbour(1);
  }

  function extend() {
    more.remove();
    for (const row of matching.slice(buttons.size, buttons.size + PAGE)) {
      const attributes = { class: "row", "aria-current": row === chosen, onclick: () => visit(row) };
      buttons.set(row, html("button", attributes, html("span", {}, row.name), cells(row)));
      byId("rows").append(buttons.get(row));
    }
    more.textContent = `Show more (${whole(matching.length - buttons.size)} left)`;
    if (matching.length > buttons.size) byId("rows").append(more);
  }

  function list() {
    const words = byId("search").value.toLowerCase().trim();
    const isChosen = (row) => [...choices].every(([menu, has]) => !menu.value || has(row, menu.value));
    const isNamed = (row) => [row.name, ...names(row)].some((name) => name.toLowerCase().includes(words));
    matching = data.rows.filter((row) => test(row) && isChosen(row) && isNamed(row));
    remembered("choices", { filter, words: byId("search").value, menus: [...choices.keys()].map((menu) => menu.value) });
    buttons = new Map();
    byId("rows").replaceChildren(matching.length ? "" : quiet("Nothing to list."));
    extend();
    showPlace();
  }

  function follow() {
    const typed = location.hash.slice(1);
    if (!typed) return choose(overview ?? matching[0] ?? { view: () => quiet(empty) });
    let name = typed;
    try {
      name = decodeURIComponent(typed);
    } catch {} // a name that was typed with a bare % in it
    const row = data.rows.find((row) => idOf(row) === name) ?? data.rows.find((row) => parts(row).includes(name));
    if (row) return choose(row, true, idOf(row) !== name && name);
    choose({ view: () => [html("h2", {}, "Not found"), note(`This page has nothing named “${name}”.`)] }, true);
  }

  for (const [label, passes] of Object.entries({ All: test, ...filters })) {
    const onclick = (click) => {
      for (const button of byId("filters").children) button.setAttribute("aria-pressed", button === click.target);
      [filter, test] = [label, passes];
      list();
    };
    const text = `${label} ${whole(data.rows.filter(passes).length)}`;
    byId("filters").append(html("button", { "aria-pressed": label === "All", onclick }, text));
  }
  for (const [label, { options, has }] of Object.entries(menus)) {
    if (options.length < 2) continue;
    const option = (value) => html("option", { value }, `${value} (${whole(data.rows.filter((row) => has(row, value)).length)})`);
    const any = html("option", { value: "" }, `Any ${label.toLowerCase()}`);
    const menu = html("select", { "aria-label": label, autocomplete: "off", onchange: list }, any, options.map(option));
    choices.set(menu, has);
    byId("menus").append(menu);
  }
  document.onkeydown = (press) => {
    const row = neighbour({ ArrowDown: 1, ArrowUp: -1, ArrowRight: 1, ArrowLeft: -1 }[press.key]);
    const isTaken = press.target.matches("input:not([type=checkbox]), select, textarea");
    if (!row || isTaken || press.altKey || press.ctrlKey || press.metaKey || press.shiftKey) return;
    press.preventDefault();
    visit(row);
    buttons.get(row).focus({ preventScroll: true });
  };
  if (overview) byId("controls").prepend(html("button", { id: "overview", onclick: () => visit(overview) }, overview.name));
  byId("previous").onclick = () => visit(neighbour(-1));
  byId("next").onclick = () => visit(neighbour(1));
  byId("summary").textContent = summary;
  byId("search").oninput = list;
  window.onhashchange = follow;
  const earlier = performance.getEntriesByType("navigation")[0]?.type === "back_forward" && remembered("choices");
  if (earlier) {
    byId("search").value = earlier.words;
    [...choices.keys()].forEach((menu, place) => (menu.value = earlier.menus[place]));
    byId("filters").children[["All", ...Object.keys(filters)].indexOf(earlier.filter)]?.click();
  }
  list();
  follow();
}
