// Draws each case's boxes over its video, and moves the timeline's cursor.
for (const source of document.querySelectorAll(".case script")) {
  const overlay = JSON.parse(source.textContent);
  const [video, canvas, timeline, cursor] = ["video", "canvas", ".timeline", ".cursor"].map(
    (name) => source.parentElement.querySelector(name));
  const pen = canvas.getContext("2d");

  function drawTube(tube, frame, predicted) {
    const box = tube.boxes[Math.min(frame, tube.boxes.length - 1)];
    if (!box) return;
    const [x1, y1, x2, y2] = box.map((v, i) => v * (i % 2 ? video.clientHeight : video.clientWidth));
    pen.setLineDash(predicted ? [] : [5, 4]);
    pen.strokeStyle = pen.fillStyle = tube.colour;
    pen.lineWidth = 2;
    pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
    if (!predicted) return;
    const top = Math.max(y1 - 15, 0);
    pen.font = "12px system-ui, sans-serif";
    pen.fillRect(x1 - 1, top, pen.measureText(tube.label).width + 6, 15);
    pen.fillStyle = "black";
    pen.fillText(tube.label, x1 + 2, top + 11);
  }

  function draw() {
    canvas.width = video.clientWidth * devicePixelRatio;
    canvas.height = video.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    const frame = Math.floor(video.currentTime * overlay.fps + 1e-3);
    for (const tube of overlay.true.tubes) drawTube(tube, frame, false);
    for (const tube of overlay.predicted.tubes) drawTube(tube, frame, true);
    cursor.style.left = `${100 * video.currentTime / video.duration}%`;
    requestAnimationFrame(draw);
  }

  timeline.addEventListener("click", (event) => {
    const area = timeline.getBoundingClientRect();
    video.currentTime = video.duration * (event.clientX - area.left) / area.width;
  });
  draw();
}
