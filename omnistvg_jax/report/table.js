// Sorts, filters and pages the table of `table.html`. It knows nothing of what its rows mean.

const searchable = (text) => text.normalize("NFC").toLowerCase().replace(/\s+/g, " ");

// Returns the words of a search, and each phrase in quotation marks as one term.
const searchTerms = (text) => searchable(text).split(/["“”]/)
  .flatMap((part, n) => n % 2 ? [part.trim()] : part.split(" "));

// A row has `cells`, the `texts` that the search reads, `hasVideo`, and a function `details` that
// makes the element which a click opens, if any does. A function `shown` may make what is shown for
// the cells after the first. The table starts in ascending order of `sortedBy`. Returns `open`,
// which shows the details of the row with a given index.
function recordTable(element, rows, sortedBy) {
  const PAGE_SIZE = 100;
  const [search, onlyVideos, count, body, more] =
    ["[type=search]", ".filters [type=checkbox]", ".count", "tbody", ".more"]
      .map((name) => element.querySelector(name));
  const headers = [...element.querySelectorAll("th")];
  const byName = new Intl.Collator(undefined, { numeric: true }).compare;
  const entries = rows.map((row) => ({ ...row, text: row.texts.map(searchable).join("\n") }));
  const unsorted = [...entries];
  let listed = PAGE_SIZE;

  // A row's elements are made once, so that its video plays on while the table changes.
  function tableRows(entry) {
    entry.line ??= summaryLine(entry);
    if (!entry.isOpen) return [entry.line];
    entry.opened ??= make("tr", {}, make("td", {}, entry.details()));
    entry.opened.firstChild.colSpan = visibleColumns();
    return [entry.line, entry.opened];
  }

  function summaryLine(entry) {
    const [name, ...others] = entry.cells;
    const opener = make("button", { ariaExpanded: Boolean(entry.isOpen) }, name);
    const shown = entry.shown?.() ?? others.map((cell) => typeof cell == "number" ? cell.toFixed(1) : cell ?? "–");
    if (!entry.details) return make("tr", {}, ...[name, ...shown].map((cell) => make("td", {}, cell)));
    const onclick = () => {
      opener.ariaExpanded = entry.isOpen = !entry.isOpen;
      entry.isOpen ? entry.line.after(tableRows(entry)[1]) : entry.opened.remove();
    };
    return make("tr", { className: "row", onclick },
      make("td", {}, opener, entry.hasVideo ? make("span", { className: "has-video" }, "video") : ""),
      ...shown.map((cell) => make("td", {}, cell)));
  }

  function visibleColumns() {  // A narrow page hides some columns.
    return headers.filter((header) => getComputedStyle(header).display != "none").length;
  }

  function show(limit = PAGE_SIZE) {
    const terms = searchTerms(search.value);
    const found = entries.filter((entry) =>
      (entry.hasVideo || !onlyVideos?.checked) && terms.every((term) => entry.text.includes(term)));
    body.replaceChildren(...found.slice(0, listed = limit).flatMap(tableRows));
    count.textContent = `${found.length} of ${entries.length}`;
    more.hidden = found.length <= listed;
  }

  function sort(column, sign) {  // Among equal rows, those with a video come first.
    headers.forEach((header, n) => { header.ariaSort = n != column ? null : sign > 0 ? "ascending" : "descending"; });
    const compare = (a, b) => typeof a == "string" ? byName(a, b) : a - b;
    entries.sort((a, b) => sign * compare(a.cells[column], b.cells[column]) || b.hasVideo - a.hasVideo);
  }

  headers.forEach((header, column) => {
    header.onclick = () => { sort(column, header.ariaSort == "ascending" ? -1 : 1); show(); };
  });
  element.querySelector(".filters").oninput = () => show();
  more.onclick = () => show(listed + 5 * PAGE_SIZE);
  matchMedia("(max-width: 700px)").onchange = () => show(listed);
  // After Back, the browser fills in the filters once the page has loaded, and sends no input event.
  addEventListener("pageshow", () => setTimeout(() => show(listed)));
  sort(sortedBy, 1);
  const first = entries.slice(0, PAGE_SIZE).find((entry) => entry.hasVideo) ?? entries[0];
  if (first?.details) first.isOpen = true;
  show();

  function open(index) {
    const entry = unsorted[index];
    search.value = "";
    show(Math.max(listed, entries.indexOf(entry) + 1));
    if (!entry.isOpen) entry.line.click();
    entry.line.querySelector("button").focus({ preventScroll: true });
    entry.line.scrollIntoView({ block: "center" });
  }
  return { open };
}
