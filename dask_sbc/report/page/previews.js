// What the pages of the archive's commands share: previews, the items that were not searched, and plain explanations.
const range = (start, end) => `${clock(start)} to ${clock(end)}`;
const loadAll = (keys) => Promise.all(keys.map((key) => key && load(key)));
const notesOf = (previews) => [...new Set(previews.flatMap((preview) => preview?.notes ?? []))].map(note);
const excerptText = ({ excerpts, seconds }) => `${excerpts} excerpts of ${whole(seconds / excerpts)} s, evenly spaced from start to end`;

// A preview with its box, and the time in its source. It is mirrored to look like what it is compared with.
function previewFrame(preview, mirrored = false) {
  if (!preview) return null;
  const { box, times, seconds } = preview;
  const element = frame({ ...preview, mirrored }, box && mirrored ? [1 - box[2], box[1], 1 - box[0], box[3]] : box);
  const video = element.querySelector("video");
  if (!video) return element;
  const timeAt = (at) => clock(times[Math.min(times.length - 1, Math.floor((times.length * at) / seconds + 1e-3))]);
  const stamp = html("span", { class: "stamp" }, timeAt(seconds / 2));
  video.addEventListener("timeupdate", () => (stamp.textContent = timeAt(video.currentTime)));
  element.append(stamp);
  return element;
}

// The control of the clips in `panels`, which are all as long as `preview`. It says so if they leave anything out.
const previewPlayer = (panels, preview) =>
  preview?.clip && [
    player(panels, { seconds: preview.seconds }),
    preview.excerpts && quiet(`Too long to play whole: these are ${excerptText(preview)}.`),
  ];

// Many figures, each of which plays while it is pointed at. Native controls would be mirrored along with the picture.
function gallery(figures) {
  const panels = html("div", { class: "panels gallery" }, figures);
  for (const video of panels.querySelectorAll("video")) {
    Object.assign(video, { loop: true, tabIndex: 0, title: "Point to play" });
    video.onpointerenter = video.onfocus = () => video.play().catch(() => {});
    video.onpointerleave = video.onblur = () => video.pause();
  }
  return panels;
}

// `terms` maps words of the page to what they mean.
const glossary = (terms) =>
  card(
    html("h3", {}, "How to read this"),
    html("dl", {}, Object.entries(terms).map(([term, meaning]) => [html("dt", {}, term), html("dd", {}, meaning)])),
  );

// `browse`, for rows among which some have a `failure` in place of an answer. `filters`, `cells`, `view` and `names`
// never see those. `doubt` says what is not known of such an item.
function browseSearched({ summary, filters, cells, view, names = () => [], doubt, verb = "searched", ...rest }) {
  const hasFailed = (row) => "failure" in row, failures = data.rows.filter(hasFailed).length;
  const searched = Object.entries(filters).map(([label, passes]) => [label, (row) => !hasFailed(row) && passes(row)]);
  const failureView = (row) => [
    html("h2", {}, row.name),
    html("section", { class: "card failure" }, html("h3", { class: "alarm" }, `Not ${verb}`), html("p", {}, row.failure), html("p", {}, doubt)),
  ];
  browse({
    summary,
    filters: { ...(failures && { [`Not ${verb}`]: hasFailed }), ...Object.fromEntries(searched) },
    cells: (row) => (hasFailed(row) ? html("strong", { class: "alarm" }, `not ${verb}`) : cells(row)),
    view: (row) => (hasFailed(row) ? failureView(row) : view(row)),
    names: (row) => (hasFailed(row) ? [] : names(row)),
    ...rest,
  });
  if (failures) byId("summary").prepend(html("strong", { class: "alarm" }, `${whole(failures)} not ${verb}`), " · ");
}

// A copy beside its source, for `reuse` and `duplicates`. Each side is { title, name, start, end, seconds }.
const speedText = (speed) => Math.abs(speed - 1) >= 0.005 && `at ${Number(speed.toFixed(2))}× the speed`;
const EVIDENCE =
  "How strongly the details and motion speak for a copy rather than a look-alike, such as another take from the same " +
  "camera. It is counted in bits and adds up, so a long or busy copy has more. It is not a probability: watch those " +
  "with the least.";

// Two timelines, slid and stretched so that the copy lies over its source.
function alignedTimelines(copy, source) {
  const stretch = (copy.end - copy.start) / (source.end - source.start) || 1;
  const inCopy = (time) => copy.start + (time - source.start) * stretch;
  const first = Math.min(0, inCopy(0)), last = Math.max(copy.seconds, inCopy(source.seconds));
  const x = (time) => 80 + (920 * (time - first)) / (last - first);
  const block = (kind, start, end, y, height = 14) =>
    svg("rect", { class: kind, x: x(start), width: Math.max(2, x(end) - x(start)), y, height });
  const track = ({ title, start, end, seconds }, at, y, textY) => [
    svg("text", { y: y + 11 }, title),
    block("track", at(0), at(seconds), y),
    block("span", at(start), at(end), y),
    svg("text", { x: x(at(seconds)), y: textY, "text-anchor": "end" }, clock(seconds)),
    x(at(seconds)) - x(at(0)) > 90 && svg("text", { x: x(at(0)), y: textY }, clock(0)),
  ];
  return svg(
    "svg",
    { viewBox: "0 0 1000 84", role: "img", "aria-label": "Where the span lies in each" },
    block("link", copy.start, copy.end, 32, 20),
    track(copy, (time) => time, 18, 12),
    track(source, inCopy, 52, 81),
  );
}

// `match` is a row of the table, with the `keys` of its previews if they were made. Pictures have no `start`.
async function sideBySide(copy, source, match) {
  const [ours, theirs] = await loadAll(match.keys ?? []), isVideo = copy.start !== null && source.start !== null;
  const side = ({ title, name, start, end }, picture, ...facts) =>
    figure(picture, `${title}: ${name}`, present([isVideo && range(start, end), facts]).join(", "));
  const speed = isVideo && speedText(match.speed ?? 1);
  const part = match.is_cropped && `only ${theirs?.box ? "the box, " : ""}${placeText([match.x0, match.y0, match.x1, match.y1].map(Math.round))}`;
  const pair = html(
    "div",
    { class: "panels pair" },
    side(copy, previewFrame(ours), speed),
    side(source, previewFrame(theirs, match.mirrored), part, match.mirrored && "mirrored", speed && theirs?.clip && "played in step"),
  );
  return [notesOf([ours, theirs]), isVideo && alignedTimelines(copy, source), pair, previewPlayer(pair, ours)];
}
