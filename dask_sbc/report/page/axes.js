// What charts through time share.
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
