// What every page shares: building elements, formatting times, loading views on demand, and axes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString("en");
const count = (number, noun, plural = `${noun}s`) => `${whole(number)} ${number === 1 ? noun : plural}`;
const percent = (share) => `${100 * Math.min(1, Math.max(0, share))}%`;
const present = (children) => children.flat(Infinity).filter(Boolean);
// Unlike decodeURIComponent, it also takes a name that is not UTF-8.
const unquoted = (url) => new TextDecoder().decode(Uint8Array.from(unescape(url), (letter) => letter.charCodeAt(0)));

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

// Convert between a source's seconds and footage seconds, which leave out its `pauses`, each [at, seconds].
const sourceTime = (time, pauses) => pauses.reduce((sum, [at, lasts]) => sum + (at <= time ? lasts : 0), time);
const footageTime = (time, pauses) => pauses.reduce((left, [at, lasts]) => (left > at ? Math.max(at, left - lasts) : left), time);

// What a tab keeps of this page when it is left and returned to. A browser may forbid that.
function remembered(name, value) {
  try {
    if (value === undefined) return JSON.parse(sessionStorage.getItem(`${location.pathname} ${name}`));
    sessionStorage.setItem(`${location.pathname} ${name}`, JSON.stringify(value));
  } catch {}
}

// A page on disk may not fetch, so each view is a script that calls `loaded`. Its pictures are in the same `folder`.
const views = new Map();
function loaded(key, view) {
  views.set(document.currentScript.getAttribute("src"), JSON.stringify(view));
}
async function load(key, folder = data.assets) {
  const src = `${folder}/${key}.js`;
  if (!views.has(src)) await new Promise((done) => document.head.append(html("script", { src, onload: done, onerror: done })));
  if (!views.has(src)) return { notes: [`Cannot show the details: keep the folder ${unquoted(folder)} beside this page.`] };
  const isFile = (name, value) => ["picture", "clip"].includes(name) && typeof value === "string";
  return JSON.parse(views.get(src), (name, value) => (isFile(name, value) ? `${folder}/${value}` : value));
}

// The axes of charts over time.
const TIME_STEPS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 86400];
const stepFor = (range, most, steps) => steps.find((step) => range / step <= most) ?? range;
function ticks(low, high, step) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, number) => (first + number) * step);
}

// Holds a chart, and calls `draw` with each new width, so that its text keeps its size.
function redrawn(chart, draw) {
  const holder = html("div", {}, chart);
  const observer = new ResizeObserver(() => (holder.isConnected ? draw(holder.clientWidth) : observer.disconnect()));
  observer.observe(holder);
  return holder;
}
