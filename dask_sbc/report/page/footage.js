// Pictures and clips with their captions. Footage is { picture, clip, mirrored }, and may lack any of them.
function frame(footage, box) {
  if (!footage?.picture) return html("div", { class: "missing" }, "No picture");
  const { picture, clip, size, peak, lasts } = footage;
  const media = clip
    ? html("video", { src: clip, poster: picture, preload: "none", playsinline: "" })
    : html("img", { src: picture, alt: "" });
  Object.assign(media, { muted: true, excerpt: lasts && { peak, lasts } });
  const sides = box && [box[1], 1 - box[2], 1 - box[3], box[0]].map(percent).join(" ");
  const outline = box && html("div", { class: "outline", style: `inset: ${sides}` });
  const style = size ? `--aspect: ${size[1] / size[0]}` : "";
  return html("div", { class: footage.mirrored ? "frame mirrored" : "frame", style }, media, outline);
}

const figure = (content, title, ...caption) =>
  html("figure", {}, content, html("figcaption", {}, title && html("strong", {}, title), caption));

// One control for all the clips in `panels`, so that they run in step. It rests at `peak`, as the posters do.
// A video with an `excerpt` has only the seconds around the peak. Before and after them it waits, dimmed.
function player(panels, { start, seconds, peak = seconds / 2 }, pauses = []) {
  const videos = [...panels.querySelectorAll("video")], [lead] = videos;
  if (!lead) return null;
  const offset = (video) => (video.excerpt ? peak - video.excerpt.peak : 0), length = (video) => video.excerpt?.lasts ?? seconds;
  const clockAt = (at) => (start === undefined ? "" : clock(sourceTime(footageTime(start, pauses) + at, pauses)));
  const time = html("span", { class: "quiet" }, clockAt(peak));
  const slider = html("input", { type: "range", max: seconds, step: "any", value: peak, "aria-label": "Time" });
  const button = html("button", {}, "Play");
  let playing = false;
  const position = () => offset(lead) + lead.currentTime;
  function align(to, exactly) {
    for (const video of videos) {
      const own = to - offset(video), within = Math.min(Math.max(own, 0), length(video)), waits = video !== lead && own !== within;
      video.preload = "auto";
      video.classList.toggle("waiting", Math.abs(own - within) > 0.1);
      const hasDrifted = video !== lead && !video.seeking && Math.abs(video.currentTime - within) > (video.paused ? 0.05 : 0.5);
      if (exactly || hasDrifted) video.currentTime = within;
      if (!playing || waits) video.pause();
      else if (video.paused && !video.ended) video.play().catch(() => {}); // a pause rejects a pending play
    }
  }
  function run(on, from) {
    playing = on;
    button.textContent = on ? "Pause" : "Play";
    align(from, true);
  }
  button.onclick = () => run(!playing, lead.ended ? offset(lead) : position());
  for (const video of videos) video.parentElement.onclick = button.onclick;
  slider.oninput = () => run(false, slider.valueAsNumber);
  lead.onended = () => playing && lead.isConnected && run(true, offset(lead));
  lead.ontimeupdate = () => {
    if (playing) align((slider.value = position()), false);
    time.textContent = clockAt(position());
  };
  return html("div", { class: "player" }, button, slider, time);
}

const placeText = ([x0, y0, x1, y1]) => `x ${x0}–${x1}, y ${y0}–${y1}`;
const originText = ({ name, seconds, place, mirrored, turn }) =>
  `${name}${seconds === null ? "" : ` at ${clock(seconds)}`}, ${placeText(place)}` +
  `${turn ? `, turned by ${turn}°` : ""}${mirrored ? ", mirrored" : ""}`;
