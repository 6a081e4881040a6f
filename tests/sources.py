"""Stand-ins, on the loopback interface, for the Hugging Face hub and the weights' authors."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse
import zipfile

COMMIT = "c0ffee" + "0" * 34


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        server.asked.append((path, self.headers.get("Range")))
        if path.startswith("/api/datasets/"):
            return self.answer(200, json.dumps(self.listing()).encode())
        found = re.fullmatch(r"/(datasets/)?(.+?)/resolve/(\w+)/(.+)", path)
        if found and found[1] and server.gated:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        name = f"{'dataset' if found[1] else found[2]}/{found[4]}" if found else path[1:]
        if not (file := server.folder / name).is_file():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        size = file.stat().st_size
        commit = found[3] if found and len(found[3]) == 40 else COMMIT
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(name.encode()).hexdigest()}
        asked = server.takes_ranges and re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""
        )
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.answer(206 if asked else 200, b"", headers, end - start)
        with file.open("rb") as source, contextlib.suppress(ConnectionError):
            source.seek(start)
            while self.command == "GET" and (left := end - source.tell()):
                if not server.goes_on(name, source.tell()):
                    break
                written = self.wfile.write(source.read(min(left, server.chunk)))
                with server.lock:  # Each request has its own thread.
                    server.sent += written

    def answer(self, status, content, headers=(), length=None):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": length or len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def listing(self):
        files, root = [], self.server.folder / "dataset"
        for path in sorted(filter(lambda path: path.is_file(), root.rglob("*"))):
            size, digest = path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()
            large = (
                {"lfs": {"size": size, "sha256": digest, "pointerSize": 1}} if size > 999 else {}
            )
            files.append({"rfilename": str(path.relative_to(root)), "size": size, **large})
        card = {"license": "cc-by-nc-4.0"}
        return {"id": "a/b", "sha": COMMIT, "siblings": files, "cardData": card}


def publish(data, folder):
    """Packs a data set under names that say nothing of what the files hold."""
    (folder := folder / "dataset").mkdir(exist_ok=True)
    videos = sorted((data / "videos").iterdir())
    for part in range(4):
        with zipfile.ZipFile(folder / f"part{part}.zip", "w") as archive:
            for video in videos[part::4]:
                archive.write(video, f"release/clips/{video.name}")
    for split in ("train", "test"):
        (folder / f"Omni_{split.title()}.JSON").write_bytes(
            (data / f"annos/{split}.json").read_bytes()
        )
    (folder / "README.md").write_text("A data set.")
    return folder


@contextlib.contextmanager
def serve(folder):
    """`folder/dataset` is every data set, `folder/OWNER/NAME` a model, and the rest plain files."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        server.asked, server.sent, server.chunk = [], 0, 2**14
        server.lock = threading.Lock()
        server.gated, server.takes_ranges = False, True
        server.goes_on = lambda name, offset: True  # If not, the connection breaks there.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
