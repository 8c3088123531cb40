// An item's score through time, against the threshold. A click calls `onEvent` with the nearest event.
// It is drawn anew for each width, so that its text keeps its size. Pauses take no room, and are marked.
function timeline(row, { seconds, points }, onEvent) {
  const [left, top, bottom] = [34, 18, 140], { pauses, events } = row;
  const length = footageTime(seconds, pauses), ceiling = 1.05 * Math.max(row.score, row.threshold ?? 0, 1);
  // Normal footage scores far above 0, so an axis from 0 would flatten the curve.
  const floor = 0.85 * Math.min(row.threshold ?? Infinity, ...points.map(([, bits]) => bits));
  const y = (bits) => bottom - ((bottom - top) * (bits - floor)) / (ceiling - floor);
  const peak = points.reduce((best, point) => (point[1] > best[1] ? point : best));
  const chart = svg("svg", { class: "timeline", height: bottom + 22, role: "img", "aria-label": "Score through time, in bits" });

  function draw(width) {
    const right = width - 16, across = (time) => left + ((right - left) * time) / length;
    const x = (time) => across(footageTime(time, pauses));
    const level = (bits, kind) => svg("line", { class: kind, x1: left, x2: right, y1: y(bits), y2: y(bits) });
    const timeStep = stepFor(length, (right - left) / 70, TIME_STEPS);
    const breaks = pauses.filter(([, lasts]) => lasts >= 1);
    let labelled = -Infinity;
    const pauseMark = ([at, lasts]) => {
      const place = across(at), text = `paused ${clock(lasts, 0)}`, hasRoom = place - labelled > 100;
      if (hasRoom) labelled = place;
      return [
        svg("line", { class: "pause", x1: place, x2: place, y1: top, y2: bottom }, svg("title", {}, text)),
        hasRoom && svg("text", { x: Math.min(place, right - 30), y: top - 5, "text-anchor": "middle" }, text),
      ];
    };
    chart.onclick = (click) => {
      const at = click.clientX - chart.getBoundingClientRect().left;
      const away = (event) => Math.max(0, x(event.start_seconds) - at, at - x(event.end_seconds));
      const lasts = (event) => event.end_seconds - event.start_seconds;
      const [nearest] = events.toSorted((one, other) => away(one) - away(other) || lasts(one) - lasts(other));
      if (nearest && away(nearest) < 24) onEvent(nearest);
    };
    chart.replaceChildren(
      ...present([
        ticks(floor, ceiling, stepFor(ceiling - floor, 5, [1, 2, 5, 10, 20, 50, 100, 200])).map((bits) => [
          level(bits, "axis"),
          svg("text", { x: left - 8, y: y(bits) + 4, "text-anchor": "end" }, whole(bits)),
        ]),
        ticks(0, length, timeStep).map((time) =>
          svg("text", { x: across(time), y: bottom + 18, "text-anchor": "middle" }, clock(sourceTime(time, pauses), 0)),
        ),
        events.map((event) => {
          const shape = { x: x(event.start_seconds), y: top, height: bottom - top };
          const width = Math.max(3, x(event.end_seconds) - shape.x);
          return svg("rect", { class: event.accepted ? "event accepted" : "event", ...shape, width }, svg("title", {}, `Event ${event.number}${event.accepted ? ", accepted" : ""}`));
        }),
        breaks.map(pauseMark),
        svg("polyline", { class: "curve", points: points.map(([time, bits]) => `${x(time)},${y(bits)}`).join(" ") }),
        row.threshold !== null && [
          level(row.threshold, "threshold"),
          svg("text", { x: left + 4, y: y(row.threshold) - 5 }, "threshold"),
        ],
        svg("circle", { class: row.flagged ? "peak" : "span", cx: x(peak[0]), cy: y(peak[1]), r: 3.5 }),
      ]),
    );
  }

  return redrawn(chart, draw);
}
