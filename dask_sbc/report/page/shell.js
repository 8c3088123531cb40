// What every page shares: building elements, loading views on demand, and the list of items.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const asset = (name) => `${data.assets}/${name}`;
const whole = (number) => Math.round(number).toLocaleString("en");
const count = (number, noun, plural = `${noun}s`) => `${whole(number)} ${number === 1 ? noun : plural}`;
const percent = (share) => `${100 * Math.min(1, Math.max(0, share))}%`;
const present = (children) => children.flat(Infinity).filter(Boolean);

// Children that are strings become text, so no name is ever read as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const card = (...children) => html("section", { class: "card" }, children);
const quiet = (...children) => html("p", { class: "quiet" }, children);
const note = (text) => text && html("p", { class: "note" }, text);

function bar(share, mark = null, alarm = false) {
  const tick = mark !== null && html("b", { style: `left: ${percent(mark)}` });
  return html("div", { class: alarm ? "bar alarm" : "bar" }, html("i", { style: `width: ${percent(share)}` }), tick);
}

function clock(seconds, digits = 1) {
  const unit = 10 ** digits, rounded = Math.round(seconds * unit) / unit;
  const minutes = Math.floor(rounded / 60), rest = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  if (minutes < 60) return `${minutes}:${rest}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${rest}`;
}

// A page on disk may not fetch, so each view is a script that calls `loaded`.
const views = new Map();
function loaded(key, view) {
  views.set(key, view);
}
function load(key) {
  if (views.has(key)) return Promise.resolve(views.get(key));
  return new Promise((resolve) => {
    const lost = { notes: [`Cannot show the details: keep the folder ${unescape(data.assets)} beside this page.`] };
    const done = () => resolve(views.get(key) ?? lost);
    document.head.append(html("script", { src: asset(`${key}.js`), onload: done, onerror: done }));
  });
}

// `filters` maps labels to tests of a row, `cells` fills a row of the list, and `view` makes its page.
// An `overview` has a `name` and a `view` of its own. It has a button above the list, and is shown first.
function browse({ summary, filters, cells, view, overview }) {
  const PAGE = 200;
  const address = (row) => `#${encodeURIComponent(row.name.toWellFormed())}`;
  let test = () => true, matching = [], chosen = null, buttons = new Map();

  async function choose(row) {
    buttons.get(chosen)?.removeAttribute("aria-current");
    buttons.get((chosen = row))?.setAttribute("aria-current", "true");
    byId("overview")?.setAttribute("aria-pressed", row === overview);
    const parts = await (row === overview ? overview.view() : view(row));
    if (chosen !== row) return;
    byId("view").replaceChildren(...present([parts]));
    byId("view").scrollTop = 0;
  }

  function extend() {
    for (const row of matching.slice(buttons.size, buttons.size + PAGE)) {
      const attributes = { class: "row", title: row.name, "aria-current": row === chosen };
      const onclick = () => (history.replaceState(null, "", address(row)), choose(row));
      buttons.set(row, html("button", { ...attributes, onclick }, html("span", {}, row.name), cells(row)));
      byId("rows").append(buttons.get(row));
    }
    const left = matching.length - buttons.size, onclick = (click) => (click.target.remove(), extend());
    if (left) byId("rows").append(html("button", { class: "more", onclick }, `Show more (${whole(left)} left)`));
  }

  function list() {
    const words = byId("search").value.toLowerCase();
    matching = data.rows.filter((row) => test(row) && row.name.toLowerCase().includes(words));
    buttons = new Map();
    byId("rows").replaceChildren(matching.length ? "" : quiet("Nothing to list."));
    extend();
  }

  for (const [label, passes] of Object.entries({ All: test, ...filters })) {
    const onclick = (click) => {
      for (const button of byId("filters").children) button.setAttribute("aria-pressed", button === click.target);
      test = passes;
      list();
    };
    const text = `${label} ${whole(data.rows.filter(passes).length)}`;
    byId("filters").append(html("button", { "aria-pressed": label === "All", onclick }, text));
  }
  byId("rows").onkeydown = (press) => {
    const next = { ArrowDown: press.target.nextElementSibling, ArrowUp: press.target.previousElementSibling }[press.key];
    if (!next?.matches(".row")) return;
    press.preventDefault();
    next.focus();
    next.click();
  };
  if (overview) {
    const onclick = () => (history.replaceState(null, "", "#"), choose(overview));
    byId("controls").prepend(html("button", { id: "overview", onclick }, overview.name));
  }
  byId("summary").textContent = summary;
  byId("search").oninput = list;
  window.onhashchange = () => choose(data.rows.find((row) => address(row) === location.hash) ?? overview ?? data.rows[0]);
  list();
  if (data.rows.length) window.onhashchange();
}
