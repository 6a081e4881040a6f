// Fills the evaluation report's table. A row opens to its sentence, its timeline and its video.

function details(row) {
  const tracks = timeline(row.duration, row.timeline, row.saliency, (seconds) => video?.seek(seconds));
  const video = row.clip && player(row.clip, [
    { name: "predicted, solid", isDashed: false, tubes: row.clip.predicted },
    { name: "true, dashed", isDashed: true, tubes: row.clip.true },
  ], tracks.showTime);
  const sentence = row.words.flatMap(([word, colour]) => [marked(word, colour), " "]);
  return make("div", { className: "details" }, video?.element ?? "", make("div", {},
    make("p", { className: "sentence", dir: "auto" }, ...sentence),
    ...row.notes.map((note) => make("p", {}, note)),
    make("p", { className: "hint points" }, row.points),
    row.timeline.length ? tracks.element : "",
    row.command ? make("p", { className: "hint" }, "To play this video here, run this command and reload: ",
      make("code", { className: "command" }, row.command)) : ""));
}

recordTable(report.querySelector(".record-table"), JSON.parse(report.querySelector("script").textContent).map((row) => {
  const sentence = row.words.map(([word]) => word).join(" ");
  return {
    cells: [row.key, sentence, ...row.values, row.main_error],
    texts: [row.key, sentence, ...row.causes, ...row.notes],
    hasVideo: Boolean(row.clip),
    details: () => details(row),
  };
}), 2);

// A notebook may show several reports, whose sections have the same ids.
for (const link of report.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    report.querySelector(link.hash).scrollIntoView();
  };
}
