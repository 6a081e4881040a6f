// Plays a clip of `clips.py` under layers of boxes. It needs boxes.js.

// Each layer has the `name` of its checkbox, `isDashed` and `tubes`. A tube has a `label`, a
// `colour`, and `boxes` with an entry for each of the clip's frames. `onTime` is told the seconds
// of the frame on show. Returns the element, and a function that seeks to a time in seconds.
// A clip from within a longer video has its `first_frame` there, and the `times` of its frames.
function player(clip, layers, onTime) {
  const last = clip.frames.length - 1;
  const video = make("video", {
    loop: true, muted: true, playsInline: true, autoplay: true, src: `data:video/mp4;base64,${clip.mp4}` });
  const canvas = make("canvas", {});
  const slider = make("input", { type: "range", ariaLabel: "Frame", min: 0, max: last, value: 0 });
  const play = make("button", { className: "play" }, "Play");
  const enlarge = make("button", {}, "Full screen");
  const position = make("span", { className: "position" });
  const switches = layers.map(() => make("input", { type: "checkbox", checked: true, onchange: draw }));
  const thinned = `This copy has ${clip.frames.length} of the video's ${clip.frames[last] + 1} frames.`;
  const element = make("figure", { className: "player", tabIndex: -1 },
    make("div", { className: "screen" }, video, canvas),
    slider,
    make("p", { className: "controls" }, play, enlarge, position),
    make("p", { className: "layer-switches" }, ...layers.map(({ name }, n) => make("label", {}, switches[n], ` ${name}`))),
    clip.frames[last] > last ? make("p", { className: "hint" }, thinned) : "");
  element.style.setProperty("--aspect", clip.size[0] / clip.size[1]);

  const current = () => Math.min(Math.floor(video.currentTime * clip.fps + 1e-3), last);
  function goTo(index) {  // The middle of a frame is safe from rounding.
    video.currentTime = (Math.max(Math.min(index, last), 0) + 0.5) / clip.fps;
    draw();
  }

  function draw() {
    const index = current(), seconds = clip.times?.[index] ?? clip.frames[index] / clip.source_fps;
    drawBoxes(canvas, layers.filter((_, n) => switches[n].checked).flatMap(({ tubes, isDashed }) =>
      tubes.filter(({ boxes }) => boxes[index])
        .map(({ boxes, label, colour }) => ({ corners: boxes[index], label, colour, isDashed }))));
    slider.value = index;
    slider.ariaValueText = position.textContent = `${seconds.toFixed(2)} s, frame ${clip.frames[index] + (clip.first_frame ?? 0)}`;
    onTime(seconds);
  }

  let animation;
  video.onplay = video.onpause = function follow() {
    const label = video.paused ? "Play" : "Pause";
    if (play.textContent != label) play.textContent = label;
    cancelAnimationFrame(animation);
    if (!video.paused) animation = requestAnimationFrame(follow);
    draw();
  };
  video.onseeked = draw;
  new ResizeObserver(draw).observe(canvas);

  // A pause that interrupts play() rejects its promise, which is no error here.
  play.onclick = canvas.onclick = () => video.paused ? video.play().catch(() => {}) : video.pause();
  slider.oninput = () => { video.pause(); goTo(slider.valueAsNumber); };
  enlarge.onclick = () => document.fullscreenElement ? document.exitFullscreen() : element.requestFullscreen();
  element.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.metaKey) return;  // With those, an arrow is Back or Forward.
    event.preventDefault();
    video.pause();
    goTo(current() + step);
  };
  const seek = (seconds) => goTo(clip.frames.findLastIndex((frame) => frame <= seconds * clip.source_fps));
  return { element, seek };
}
