// The query rebuilt from its pieces, beside the source of the chosen piece.
function rebuiltPanels({ picture, cell, labels, pieces }, [height, width], box) {
  const zoom = Math.ceil(700 / width), side = cell * zoom;
  const canvas = html("canvas", { width: width * zoom, height: height * zoom }), pen = canvas.getContext("2d");
  const source = html("div", { class: "source" }), rebuilt = frame({ picture });
  const shapes = new Map(), flat = labels.flat();
  let distance = Infinity, first = 0;
  labels.forEach((line, y) =>
    line.forEach((label, x) => {
      if (!shapes.has(label)) shapes.set(label, { area: new Path2D(), edge: new Path2D() });
      const { area, edge } = shapes.get(label);
      area.rect(x * side, y * side, side, side);
      for (const [dy, dx] of [[-1, 0], [1, 0], [0, -1], [0, 1]]) {
        if (labels[y + dy]?.[x + dx] === label) continue;
        edge.moveTo((x + (dx > 0)) * side, (y + (dy > 0)) * side);
        edge.lineTo((x + (dx >= 0)) * side, (y + (dy >= 0)) * side);
      }
      // The piece nearest to the middle of the event is shown first.
      const away = Math.hypot(x * cell - ((box[0] + box[2]) * width) / 2, y * cell - ((box[1] + box[3]) * height) / 2);
      if (label && away < distance) [distance, first] = [away, label];
    }),
  );

  const options = Object.entries(pieces).sort(([, one], [, other]) => other.les - one.les);
  const menu = html(
    "select",
    { "aria-label": "Piece", onchange: () => choose(Number(menu.value)) },
    options.map(([label, piece]) => html("option", { value: label }, `${whole(piece.les)} bits: ${piece.name}`)),
  );
  const borders = html("input", { type: "checkbox", checked: "", onchange: () => choose(Number(menu.value)) });

  function stroke(label, colour, thickness) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: thickness, lineCap: "square" });
    if (shapes.has(label)) pen.stroke(shapes.get(label).edge);
  }

  function choose(label) {
    const piece = pieces[label];
    menu.value = label;
    pen.clearRect(0, 0, canvas.width, canvas.height);
    pen.fillStyle = "#7d838d";
    for (const [other, { picture }] of options) if (!picture) pen.fill(shapes.get(Number(other)).area);
    if (borders.checked) for (const other of shapes.keys()) stroke(other, "#ffffff50", 1.5);
    if (piece) stroke(label, "#0009", 7), stroke(label, "#4fd2ff", 4);
    source.replaceChildren(
      piece
        ? figure(frame(piece, piece.box), "Source of the chosen piece", originText(piece))
        : html("div", { class: "missing" }, "No piece explains this part."),
    );
  }

  canvas.onclick = (click) => {
    const y = Math.floor((click.offsetY / canvas.clientHeight) * (height / cell));
    const x = Math.floor((click.offsetX / canvas.clientWidth) * (width / cell));
    choose(labels[y]?.[x] ?? 0);
  };
  rebuilt.append(canvas);
  choose(first);
  const covered = Math.floor((100 * flat.filter(Boolean).length) / flat.length);
  const lost = options.filter(([, piece]) => !piece.picture).length;
  return html(
    "div",
    { class: "panels rebuilt" },
    figure(rebuilt, "Rebuilt from its pieces", "Click a piece to see where it came from."),
    source,
    html(
      "div",
      { class: "sidebar" },
      html("p", {}, `${count(options.length, "piece")}, covering ${covered}% of the picture.`),
      quiet("Chequered parts have no piece: they are new, or too plain or small to be worth one."),
      lost && quiet(`Plain grey parts are ${count(lost, "piece")} whose source cannot be read.`),
      options.length && menu,
      html("label", {}, borders, " Show the borders"),
    ),
  );
}
