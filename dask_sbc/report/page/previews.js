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
