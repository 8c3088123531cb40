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
