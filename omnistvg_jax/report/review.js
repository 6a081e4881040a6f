// Fills the tables of a review, and keeps the reviewer's decisions until they are saved.

const { events, videos, sentences } = JSON.parse(report.querySelector("script").textContent);
const twoDigits = (number) => `${Math.floor(number)}`.padStart(2, "0");
const clock = (seconds) => `${Math.floor(seconds / 3600)}:${twoDigits(seconds / 60 % 60)}:${twoDigits(seconds % 60)}`;

// The browser keeps the decisions through a reload, where it allows a local file to store anything.
function stored(event, decision) {
  const key = `omnistvg decision 1 ${event.id}`;
  try {
    if (decision === "") localStorage.removeItem(key);
    else if (decision) localStorage.setItem(key, decision);
    return Object.hasOwn(event.records, localStorage.getItem(key)) ? localStorage.getItem(key) : "";
  } catch {
    return "";
  }
}

let hasUnsaved = false;
addEventListener("beforeunload", (leaving) => hasUnsaved && leaving.preventDefault());

function showDecided() {
  const count = (decision) => events.filter((event) => event.decision == decision).length;
  report.querySelector(".decided").textContent =
    `${count("accepted")} accepted, ${count("rejected")} rejected, ${count("")} to decide`;
  report.querySelector(".save").disabled = count("") == events.length;
}

// A second click on a button takes its decision back.
function decisionButtons(event, onChange) {
  const buttons = [["Accept", "accepted"], ["Reject", "rejected"]].map(([label, value]) =>
    make("button", { value, ariaPressed: event.decision == value, onclick(click) {
      click.stopPropagation();
      event.decision = event.decision == value ? "" : value;
      hasUnsaved ||= stored(event, event.decision) != event.decision;
      for (const button of buttons) button.ariaPressed = event.decision == button.value;
      onChange();
    } }, label));
  return make("div", { className: "decision" }, ...buttons);
}

function saveDecisions() {
  const lines = events.filter((event) => event.decision)
    .map((event) => `${JSON.stringify(event.key)}: ${JSON.stringify(event.records[event.decision])}`);
  const href = URL.createObjectURL(new Blob([`{${lines.join(",\n")}}\n`], { type: "application/json" }));
  make("a", { href, download: "decisions.json" }).click();
  hasUnsaved = false;
}

function details(event) {
  const missing = make("p", { hidden: Boolean(event.copy || event.file) },
    "This event plays only if the folder of clips lies beside this page.");
  const video = event.copy
    ? player(event.copy, [{ name: "boxes", isDashed: false, tubes: event.copy.tubes }], () => {}).element
    : event.file && make("video", { src: event.file, controls: true, onerror: () => { missing.hidden = false; } });
  return make("div", { className: "details" }, video || "", make("div", {},
    make("p", { className: "sentence", dir: "auto" }, event.sentence),
    make("p", {}, `From ${event.times.join(" to ")}, with a chance of ${Math.round(100 * event.chance)}%.`),
    event.unsure ? make("p", {}, "The model is unsure of “", make("bdi", {}, event.unsure), "”.") : "",
    missing,
    event.file ? make("p", { className: "hint" }, make("a", { href: event.file }, "The clip"),
      " has the full size and the sound. It is in the folder that came with this page.") : ""));
}

function eventRow(event) {
  event.decision = stored(event);
  const cells = [event.video, event.sentence, ...event.seconds, event.answer, event.chance, event.decision];
  const picture = () => make("img", { className: "thumbnail", alt: "", src: `data:image/jpeg;base64,${event.thumbnail}` });
  return {
    cells,
    shown: () => [make("div", { dir: "auto" }, picture(), event.sentence), ...event.times, event.answer,
      `${Math.round(100 * event.chance)}`,
      decisionButtons(event, () => { cells[6] = event.decision; showDecided(); })],
    texts: [event.video, event.sentence, event.answer],
    hasVideo: false,
    details: () => details(event),
  };
}

function videoRow({ video, skipped, seconds }) {
  const own = byVideo.get(video) ?? [];
  const status = skipped ? `Not checked: ${skipped}` : own.length ? "" : `Checked all ${clock(Math.round(seconds))}, and found no event.`;
  const spans = (sentence, answer) =>
    own.filter((event) => event.sentence == sentence && event.answer == answer).map((event) => event.seconds);
  const openNearest = (time, row) => {
    const distance = ({ sentence, seconds: [start, end] }) =>
      Math.max(start - time, time - end, 0) + (sentence == sentences[row] ? 0 : seconds);
    eventTable.open(events.indexOf(own.reduce((a, b) => distance(b) < distance(a) ? b : a)));
  };
  const tracks = () => timeline(seconds,
    sentences.map((sentence) => [sentence, "", spans(sentence, "unsure"), spans(sentence, "yes")]),
    null, openNearest, { legend: "", format: clock }).element;
  return {
    cells: [video || "other files", status, skipped ? -1 : own.length],
    shown: () => [status ? make("span", { className: skipped ? "skipped" : "" }, status) : tracks(), skipped ? "–" : `${own.length}`],
    texts: [video, status],
    hasVideo: false,
  };
}

const byVideo = Map.groupBy(events, (event) => event.video);
const eventTable = events.length && recordTable(report.querySelector("#events .record-table"), events.map(eventRow), 0);
recordTable(report.querySelector("#videos .record-table"), videos.map(videoRow), 0);
if (events.length) {
  report.querySelector(".save").onclick = saveDecisions;
  showDecided();
}
