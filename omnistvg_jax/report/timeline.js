// Tracks of spans and of scores over one time axis.

const marked = (word, colour) => colour ? make("mark", { style: { background: colour } }, word) : word;

// `rows` and `saliency` are those of a `ReportRow`. A click on a track tells `onSeek` its seconds,
// and the index of its row. The options are the `legend`, and the `format` of the axis's seconds.
// Returns the element, and a function that moves the playhead to a time in seconds.
function timeline(duration, rows, saliency, onSeek, options = {}) {
  const {
    legend = "True spans are striped, and predicted ones are solid.",
    format = (seconds) => `${+seconds.toFixed(1)} s`,
  } = options;
  const percent = (seconds) => Math.min(100 * seconds / duration, 100);
  const bar = (className, start, end, style) => make("div", {
    className, style: { left: `${percent(start)}%`, width: `${percent(end) - percent(start)}%`, ...style } });
  const onclick = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    onSeek(duration * (clientX - left) / width, tracks.slice(-rows.length).indexOf(currentTarget.parentNode));
  };
  const track = (label, note, ...parts) => make("div", { className: "timeline-row" },
    make("div", {}, label, " ", make("span", { className: "hint" }, note)),
    make("div", { className: "track", onclick }, ...parts));
  const scale = (low, high) => make("div", { className: "scale" },
    ...[high, low].map((value) => make("span", {}, `${+value.toPrecision(3)}`)));

  const tracks = [];
  if (saliency?.ratings.length) {
    const bars = saliency.ratings.map(([start, end, rating]) =>
      bar("rating", start, end, { height: `${100 * rating / saliency.max_rating}%` }));
    tracks.push(track("true saliency", "the mean rating of each rated clip",
      make("div", { className: "ratings" }, ...bars), scale(0, saliency.max_rating)));
  }
  if (saliency?.curve.length) {
    const points = saliency.curve.map(([seconds, height]) => `${percent(seconds)},${100 - height}`);
    const innerHTML = `<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img"
      aria-label="saliency by time"><polyline points="${points.join(" ")}"/></svg>`;
    tracks.push(track("predicted saliency", "the model's score of each clip",
      make("div", { className: "saliency", innerHTML }), scale(...saliency.limits)));
  }
  for (const [label, note, truth, predicted, colour] of rows) {
    tracks.push(track(marked(label, colour), note,
      ...truth.map((span) => bar("true", ...span)), ...predicted.map((span) => bar("predicted", ...span))));
  }
  const ticks = [0, 1, 2, 3, 4].map((n) => make("span", {}, format(n * duration / 4)));
  const element = make("div", { className: "timeline" }, ...tracks,
    make("div", { className: "hint axis" }, ...ticks),
    legend && make("p", { className: "hint" }, legend));
  return { element, showTime: (seconds) => element.style.setProperty("--now", `${percent(seconds)}%`) };
}
