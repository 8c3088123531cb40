// Pictures and clips with their captions. Footage is { picture, clip, mirrored }, and may lack any of them.
function frame(footage, box) {
  if (!footage?.picture) return html("div", { class: "missing" }, "No picture");
  const picture = asset(footage.picture);
  const media = footage.clip
    ? html("video", { src: asset(footage.clip), poster: picture, preload: "none", playsinline: "" })
    : html("img", { src: picture, alt: "" });
  media.muted = true;
  const sides = box && [box[1], 1 - box[2], 1 - box[3], box[0]].map(percent).join(" ");
  const outline = box && html("div", { class: "outline", style: `inset: ${sides}` });
  return html("div", { class: footage.mirrored ? "frame mirrored" : "frame" }, media, outline);
}

const figure = (content, title, ...caption) =>
  html("figure", {}, content, html("figcaption", {}, title && html("strong", {}, title), caption));

// One control for all the clips in `panels`, so that they run in step. It rests at `peak`, as the posters do.
function player(panels, { start, seconds, peak = seconds / 2 }) {
  const videos = [...panels.querySelectorAll("video")], [lead] = videos;
  if (!lead) return null;
  const time = html("span", { class: "quiet" }, start !== undefined && clock(start + peak));
  const slider = html("input", { type: "range", max: seconds, step: "any", value: peak, "aria-label": "Time" });
  const button = html("button", {}, "Play");
  const seek = (to) => videos.forEach((video) => ((video.preload = "auto"), (video.currentTime = to)));
  let playing = false;
  function run(on) {
    playing = on;
    button.textContent = on ? "Pause" : "Play";
    for (const video of videos) on ? video.play().catch(() => {}) : video.pause(); // a pause rejects a pending play
  }
  button.onclick = () => (seek(lead.ended ? 0 : lead.currentTime), run(!playing));
  slider.oninput = () => (run(false), seek(slider.valueAsNumber));
  lead.onended = () => playing && lead.isConnected && (seek(0), run(true));
  lead.ontimeupdate = () => {
    slider.value = lead.currentTime;
    if (start !== undefined) time.textContent = clock(start + lead.currentTime);
  };
  return html("div", { class: "player" }, button, slider, time);
}

const placeText = ([x0, y0, x1, y1]) => `x ${x0}–${x1}, y ${y0}–${y1}`;
const originText = ({ name, seconds, place, mirrored, turn }) =>
  `${name}${seconds === null ? "" : ` at ${clock(seconds)}`}, ${placeText(place)}` +
  `${turn ? `, turned by ${turn}°` : ""}${mirrored ? ", mirrored" : ""}`;
