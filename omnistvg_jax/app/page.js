// The server keeps each tab's video, work and answers. This page only asks and shows, over short
// requests, so a reload or a lost connection costs nothing.
(() => {
  const find = (selector) => document.querySelector(`#app ${selector}`);
  const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
  sessionStorage.omnistvgTab ||= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "X-Tab": sessionStorage.omnistvgTab };
  const shown = {};
  let upload = null; // The one under way.
  let asked = 0; // Counts requests, so that an older answer never replaces a newer one.
  let isBusy = true;

  function show(state) {
    for (const [name, html] of Object.entries(state.panels)) {
      const panel = find(`#${name}`);
      if (!panel || (upload && name === "grounding")) continue;
      if (!(name in shown)) find(`[data-panel=${name}]`).sentence.value ||= state.sentences[name];
      if (shown[name] !== html) panel.innerHTML = shown[name] = html;
    }
    if (!upload) find("#video").textContent = state.video && `Uploaded: ${state.video}`;
    isBusy = state.is_busy;
  }

  function tell(panel, text, role = "status") {
    const line = Object.assign(document.createElement("p"), { textContent: text, role });
    line.className = role === "alert" ? "warning" : "";
    panel.replaceChildren(line);
    shown[panel.id] = null;
  }

  // It tries until the server answers.
  async function send(action, body = {}) {
    for (;;) {
      const turn = ++asked;
      try {
        const reply = await fetch(`tab/${action}`, { method: "POST", headers, body: JSON.stringify(body) });
        if (reply.status === 401) return location.reload();
        const state = await reply.json();
        find("#connection").hidden = true;
        return turn === asked && show(state);
      } catch {
        find("#connection").hidden = false;
        await pause(1000);
      }
    }
  }

  // `upload.done` resolves to whether the server has the file.
  function sendFile(file) {
    upload?.stop();
    if (file.size > Number(find("[type=file]").dataset.most)) {
      upload = null;
      return send("too-large", { name: file.name });
    }
    const own = (upload = {});
    own.done = new Promise((resolve) => {
      const request = new XMLHttpRequest();
      const finish = (fault) => {
        if (upload === own) upload = null;
        if (fault) find("#video").textContent = "";
        resolve(!fault);
        if (upload === null) send("state");
      };
      const start = () => {
        if (upload !== own) return;
        request.open("POST", `tab/upload?name=${encodeURIComponent(file.name)}`);
        request.setRequestHeader("X-Tab", headers["X-Tab"]);
        request.send(file);
      };
      own.stop = () => (request.abort(), resolve(false));
      request.upload.onprogress = ({ loaded, total }) => {
        find("#video").textContent = `Uploading ${file.name}: ${Math.floor((100 * loaded) / total) || 0}%`;
      };
      request.onload = () => finish(request.status !== 200);
      request.onerror = async () => {
        try {
          await file.slice(0, 1).arrayBuffer();
        } catch {
          upload = null;
          resolve(false);
          return send("unreadable", { name: file.name });
        }
        await send("state");
        setTimeout(start, 1000);
      };
      find("#video").textContent = `Uploading ${file.name}`;
      tell(find("#grounding"), "");
      start();
    });
  }

  async function submit(form) {
    const panel = form.dataset.panel;
    const request = { panel, sentence: form.sentence.value, subject: form.subject?.checked };
    form.waiting = request;
    if (panel === "grounding" && upload) {
      tell(find("#grounding"), "Waiting for the upload to end");
      if (!(await upload.done)) return;
    }
    if (form.waiting === request) await send("ask", request);
  }

  const on = (kind, selector, act) =>
    document.addEventListener(kind, (event) => {
      const target = event.target.closest?.(`#app :is(${selector})`);
      if (target) act(target, event);
    }, true);

  on("change", "[type=file]", (input) => input.files[0] && (sendFile(input.files[0]), (input.value = "")));
  on("dragover", ".drop", (_, event) => event.preventDefault());
  on("drop", ".drop", (_, event) => {
    event.preventDefault();
    if (event.dataTransfer.files[0]) sendFile(event.dataTransfer.files[0]);
  });
  on("submit", "form", (form, event) => (event.preventDefault(), submit(form)));
  on("click", ".cancel", ({ form }) => {
    if (form.waiting && upload && form.dataset.panel === "grounding") tell(find("#grounding"), "Cancelled.");
    form.waiting = null;
    send("cancel", { panel: form.dataset.panel });
  });
  on("click", "#example", async ({ form, value }) => {
    upload?.stop();
    upload = null;
    form.sentence.value = value;
    await send("example");
    submit(form);
  });
  on("click", "[role=tab]", (chosen) => {
    for (const tab of chosen.parentNode.children) {
      tab.ariaSelected = String(tab === chosen);
      find(`#${tab.dataset.section}`).hidden = tab !== chosen;
    }
  });

  // A file is made when it is first asked for, which can fail.
  async function isServed(address, element) {
    const reply = await fetch(address, { method: "HEAD" }).catch(() => null);
    const place = element.closest("li") || element.parentNode;
    place.querySelector(":scope > .fault")?.remove();
    if (reply?.ok) return true;
    const text = reply ? await (await fetch(address)).text() : "The server cannot be reached.";
    place.append(Object.assign(document.createElement("p"), { textContent: text, role: "alert", className: "warning fault" }));
    return false;
  }

  on("click", ".answer a[download]", async (link, event) => {
    event.preventDefault();
    if (!(await isServed(link.href, link))) return;
    Object.assign(document.createElement("a"), { href: link.href, download: link.download }).click();
  });

  // A click on an occurrence plays it, up to its end.
  on("click", ".occurrences button", (button) => {
    const video = find("#grounding video");
    video.currentTime = button.dataset.start;
    video.end = Number(button.dataset.end);
    video.play();
    video.scrollIntoView({ block: "nearest" });
  });

  // The controls lie below the video, since the browser's own would cover its timeline.
  on("click", ".controls button, #grounding video", () => {
    const video = find("#grounding video");
    video.end = undefined;
    video.paused ? video.play() : video.pause();
  });
  on("input", ".controls input", (slider) => {
    const video = find("#grounding video");
    video.currentTime = slider.value * video.duration;
  });
  for (const kind of ["timeupdate", "play", "pause"]) {
    on(kind, "#grounding video", (video) => {
      if (video.currentTime >= video.end) (video.end = undefined), video.pause();
      find(".controls input").value = video.currentTime / video.duration || 0;
      find(".controls button").textContent = video.paused ? "Play" : "Pause";
    });
  }

  // A hit is a picture until it is clicked. Its clip is cut only then.
  on("click", ".hits :is(button, video:not([controls]))", async (target, event) => {
    event.preventDefault();
    const video = target.closest("li").querySelector("video");
    if (!(await isServed(video.src, video))) return;
    video.controls = true;
    video.play().catch(() => {}); // Another hit may be started first.
  });
  on("play", ".hits video", (started) => {
    for (const video of document.querySelectorAll(".hits video")) if (video !== started) video.pause();
  });

  addEventListener("pagehide", ({ persisted }) => {
    if (!persisted) fetch("tab/leave", { method: "POST", headers, body: "{}", keepalive: true }).catch(() => {});
  });

  (async () => {
    while (!find("form")) await pause(50);
    for (let idle = Infinity; ; idle++) {
      if (isBusy || idle > 10) await send("state"), (idle = 0);
      await pause(250);
    }
  })();
})();
