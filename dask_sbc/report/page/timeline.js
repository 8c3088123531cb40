// An item's score through time, against the threshold. A click on an event calls `onEvent` with its number.
function timeline(row, view, onEvent) {
  const [left, right, top, bottom] = [34, 1000, 8, 132], { seconds, points } = view.timeline;
  const ceiling = 1.05 * Math.max(row.score, row.threshold ?? 0, 1);
  // Normal footage scores far above 0, so an axis from 0 would flatten the curve.
  const floor = 0.85 * Math.min(row.threshold ?? Infinity, ...points.map(([, bits]) => bits));
  const x = (time) => left + ((right - left) * time) / seconds;
  const y = (bits) => bottom - ((bottom - top) * (bits - floor)) / (ceiling - floor);
  const ticks = (low, high, most, steps) => {
    const step = steps.find((candidate) => (high - low) / candidate <= most) ?? high, first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, number) => (first + number) * step);
  };
  const level = (bits, kind) => svg("line", { class: kind, x1: left, x2: right, y1: y(bits), y2: y(bits) });
  const peak = points.reduce((best, point) => (point[1] > best[1] ? point : best));
  return svg(
    "svg",
    { viewBox: `0 0 ${right + 10} ${bottom + 22}`, role: "img", "aria-label": "Score through time, in bits" },
    ticks(floor, ceiling, 5, [1, 2, 5, 10, 20, 50, 100, 200]).map((bits) => [
      level(bits, "axis"),
      svg("text", { x: left - 8, y: y(bits) + 4, "text-anchor": "end" }, `${bits}`),
    ]),
    ticks(0, seconds, 10, [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 86400]).map((time) =>
      svg("text", { x: x(time), y: bottom + 18, "text-anchor": "middle" }, clock(time, 0)),
    ),
    view.events.map((event, number) => {
      const width = Math.max(3, x(event.end_seconds) - x(event.start_seconds)), onclick = () => onEvent(number);
      const shape = { x: x(event.start_seconds), y: top, width, height: bottom - top };
      return svg("rect", { class: "event", ...shape, onclick }, svg("title", {}, `Event ${number + 1}`));
    }),
    svg("polyline", { class: "curve", points: points.map(([time, bits]) => `${x(time)},${y(bits)}`).join(" ") }),
    row.threshold !== null && [
      level(row.threshold, "threshold"),
      svg("text", { x: left + 4, y: y(row.threshold) - 5 }, "threshold"),
    ],
    svg("circle", { class: row.flagged ? "peak" : "span", cx: x(peak[0]), cy: y(peak[1]), r: 3.5 }),
  );
}
