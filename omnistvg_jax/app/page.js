// The server holds each session's video, jobs and results. This page only submits requests and
// polls for the state, so nothing is lost in a reload or when the connection drops.
(() => {
  const find = (selector) => document.querySelector(`#app ${selector}`);
  const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
  sessionStorage.omnistvgSession ||= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "X-Session": sessionStorage.omnistvgSession };
  const rendered = {};
  let upload = null; // The upload in progress.
  let requestCount = 0; // Numbers the requests, so that an older reply never replaces a newer one.
  let isBusy = true;

  function render(state) {
    for (const [name, html] of Object.entries(state.panels)) {
      const panel = find(`#${name}`);
      if (!panel || (upload && name === "grounding")) continue;
      if (!(name in rendered)) find(`[data-panel=${name}]`).sentence.value ||= state.sentences[name];
      if (rendered[name] !== html) panel.innerHTML = rendered[name] = html;
    }
    if (!upload) find("#video").textContent = state.video && `Uploaded: ${state.video}`;
    isBusy = state.is_busy;
  }

  function showStatus(text) {
    find("#grounding").replaceChildren(Object.assign(document.createElement("p"), { textContent: text, role: "status" }));
    rendered.grounding = null;
  }

  // Sends an action and renders the state in the reply. Retries until the server answers.
  async function send(action, body = {}) {
    for (;;) {
      const requestNumber = ++requestCount;
      try {
        const reply = await fetch(`session/${action}`, { method: "POST", headers, body: JSON.stringify(body) });
        if (reply.status === 401) return location.reload();
        const state = await reply.json();
        find("#connection").hidden = true;
        return requestNumber === requestCount && render(state);
      } catch {
        find("#connection").hidden = false;
        await pause(1000);
      }
    }
  }

  // `upload.done` resolves to whether the server has the file.
  function sendFile(file) {
    upload?.stop();
    const maxBytes = Number(find("[type=file]").dataset.maxBytes);
    if (file.size > maxBytes) {
      upload = null;
      return send("upload-failed", { error: `${file.name} is over the limit of ${maxBytes / 2 ** 30} GiB.` });
    }
    const current = (upload = {});
    current.done = new Promise((resolve) => {
      const request = new XMLHttpRequest();
      const finish = (failed) => {
        if (upload === current) upload = null;
        if (failed) find("#video").textContent = "";
        resolve(!failed);
        if (upload === null) send("state");
      };
      const start = () => {
        if (upload !== current) return;
        request.open("POST", `session/upload?name=${encodeURIComponent(file.name)}`);
        request.setRequestHeader("X-Session", headers["X-Session"]);
        request.send(file);
      };
      current.stop = () => (request.abort(), resolve(false));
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
          return send("upload-failed", { error: `The browser cannot read ${file.name}. Choose it again.` });
        }
        await send("state");
        setTimeout(start, 1000);
      };
      find("#video").textContent = `Uploading ${file.name}`;
      showStatus("");
      start();
    });
  }

  async function submit(form, button) {
    const panel = form.dataset.panel;
    const request = { panel, sentence: form.sentence.value, by_hand: button?.name === "by_hand" };
    for (const box of form.querySelectorAll("[type=checkbox]")) request[box.name] = box.checked;
    form.pendingRequest = request;
    if (panel === "grounding" && upload) {
      showStatus("Waiting for the upload to end");
      if (!(await upload.done)) return;
    }
    if (form.pendingRequest === request) await send("submit", request);
  }

  const on = (type, selector, handle) =>
    document.addEventListener(type, (event) => {
      const target = event.target.closest?.(`#app :is(${selector})`);
      if (target) handle(target, event);
    }, true);

  on("change", "[type=file]", (input) => input.files[0] && (sendFile(input.files[0]), (input.value = "")));
  on("dragover", ".drop", (_, event) => event.preventDefault());
  on("drop", ".drop", (_, event) => {
    event.preventDefault();
    if (event.dataTransfer.files[0]) sendFile(event.dataTransfer.files[0]);
  });
  on("submit", "form", (form, event) => (event.preventDefault(), submit(form, event.submitter)));
  on("click", ".cancel", ({ form }) => {
    if (form.pendingRequest && upload && form.dataset.panel === "grounding") showStatus("Cancelled.");
    form.pendingRequest = null;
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

  // The server writes a file when it is first requested. If that fails, this shows the error.
  async function isAvailable(url, element) {
    const reply = await fetch(url, { method: "HEAD" }).catch(() => null);
    const container = element.closest("li") || element.parentNode;
    container.querySelector(":scope > .error")?.remove();
    if (reply?.ok) return true;
    const text = reply ? await (await fetch(url)).text() : "The server cannot be reached.";
    container.append(Object.assign(document.createElement("p"), { textContent: text, role: "alert", className: "warning error" }));
    return false;
  }

  on("click", ".result a[download]", async (link, event) => {
    event.preventDefault();
    if (!(await isAvailable(link.href, link))) return;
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

  // The picture is scaled to fit the element, and centred in it.
  function sendClick(video, { clientX, clientY }) {
    const { left, top, width, height } = video.getBoundingClientRect();
    const scale = Math.min(width / video.videoWidth, height / video.videoHeight);
    const x = (clientX - left - width / 2) / scale + video.videoWidth / 2;
    const y = (clientY - top - height / 2) / scale + video.videoHeight / 2;
    send("click", { choice: Number(find("#click").value), seconds: video.currentTime, x, y });
  }

  // The controls lie below the video, since the browser's own would cover its timeline.
  on("click", ".controls button, #grounding video", (target, event) => {
    const video = find("#grounding video");
    if (target === video && find("#click").value) return sendClick(video, event);
    video.end = undefined;
    video.paused ? video.play() : video.pause();
  });
  on("change", "#click", ({ value }) => value && find("#grounding video").pause());
  on("input", ".controls input", (slider) => {
    const video = find("#grounding video");
    video.currentTime = slider.value * video.duration;
  });
  for (const type of ["timeupdate", "play", "pause"]) {
    on(type, "#grounding video", (video) => {
      if (video.currentTime >= video.end) (video.end = undefined), video.pause();
      find(".controls input").value = video.currentTime / video.duration || 0;
      find(".controls button").textContent = video.paused ? "Play" : "Pause";
    });
  }

  // A search hit shows a thumbnail. Its clip is cut only when it is clicked.
  on("click", ".hits :is(button, video:not([controls]))", async (target, event) => {
    event.preventDefault();
    const video = target.closest("li").querySelector("video");
    if (!(await isAvailable(video.src, video))) return;
    video.controls = true;
    video.play().catch(() => {}); // Another hit may be started first.
  });
  on("play", ".hits video", (started) => {
    for (const video of document.querySelectorAll(".hits video")) if (video !== started) video.pause();
  });

  addEventListener("pagehide", ({ persisted }) => {
    if (!persisted) fetch("session/leave", { method: "POST", headers, body: "{}", keepalive: true }).catch(() => {});
  });

  (async () => {
    while (!find("form")) await pause(50);
    for (let idle = Infinity; ; idle++) {
      if (isBusy || idle > 10) await send("state"), (idle = 0);
      await pause(250);
    }
  })();
})();
