// Draws boxes on a canvas, and then their labels, of which none covers another.

// Each box has its `corners` as fractions of the frame, a `label`, a `colour` and `isDashed`.
function drawBoxes(canvas, boxes) {
  const LABEL_HEIGHT = 15;
  const size = [canvas.clientWidth, canvas.clientHeight], context = canvas.getContext("2d");
  [canvas.width, canvas.height] = size.map((side) => side * devicePixelRatio);
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  const pen = (strokeStyle, lineWidth, dashes = []) =>
    Object.assign(context, { strokeStyle, lineWidth }).setLineDash(dashes);

  const labels = [];
  // Dashed boxes are thin and come last, so that both kinds show where they coincide.
  for (const box of boxes.toSorted((a, b) => a.isDashed - b.isDashed)) {
    const [x1, y1, x2, y2] = box.corners.map((value, n) => value * size[n % 2]);
    for (const stroke of box.isDashed ? [["black", 1.5], ["white", 1.5, [5, 4]]] : [[box.colour, 4]]) {
      pen(...stroke);
      context.strokeRect(x1, y1, x2 - x1, y2 - y1);
    }
    const width = Math.min(context.measureText(box.label).width + 6, size[0]);
    const wanted = { x: x1 - 2, y: box.isDashed ? y2 + 2 : y1 - LABEL_HEIGHT - 2, width, height: LABEL_HEIGHT };
    const place = nearestFreePlace(wanted, labels, size);
    if (!place) continue;
    labels.push({ ...box, ...place });
    if (Math.hypot(place.x - wanted.x, place.y - wanted.y) > LABEL_HEIGHT) {  // A line leads to its box.
      pen(box.colour, 1);
      context.beginPath();
      context.moveTo(x1, box.isDashed ? y2 : y1);
      context.lineTo(place.x + 2, place.y + LABEL_HEIGHT / 2);
      context.stroke();
    }
  }
  for (const { label, colour, isDashed, x, y, width, height } of labels) {
    context.fillStyle = isDashed ? "black" : colour;
    context.fillRect(x, y, width, height);
    context.fillStyle = isDashed ? colour : "black";
    context.fillText(label, x + 3, y + 11, width - 6);
  }
}

// Moves a rectangle into the frame and clear of those `taken`. Returns nothing if there is no room.
function nearestFreePlace(wanted, taken, size) {
  const GAP = 2, { width, height } = wanted;
  const options = (axis, length, limit) => [
    wanted[axis],
    ...taken.flatMap((other) => [other[axis] - wanted[length] - GAP, other[axis] + other[length] + GAP]),
  ].map((value) => Math.max(Math.min(value, limit - wanted[length]), 0));
  const isClear = (x, y) => taken.every((other) =>
    x + width < other.x || other.x + other.width < x || y + height < other.y || other.y + other.height < y);
  const ys = options("y", "height", size[1]);
  let best, shortest = Infinity;
  for (const x of options("x", "width", size[0])) {
    for (const y of ys) {
      const distance = Math.hypot(x - wanted.x, y - wanted.y);
      if (distance < shortest && isClear(x, y)) [best, shortest] = [{ x, y, width, height }, distance];
    }
  }
  return best;
}
