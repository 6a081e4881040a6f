"""What the page asks of the server. Starlette comes with Gradio."""

import json
import pathlib
import tempfile
from typing import Any

from starlette import background, requests, responses, routing

from omnistvg_jax.app import login, result_store
from omnistvg_jax.app.sessions import PANELS, SessionManager, Tab, Upload
from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError

_HITS = 12
_LONGEST_REQUEST = 2**20  # Bytes, apart from an upload.


def of(desk: SessionManager, example: pathlib.Path) -> list[routing.Route]:
    async def act(request: requests.Request) -> responses.Response:
        if not login.admits(request):
            return responses.PlainTextResponse("Log in first.", 401)
        # Another site's page cannot send a header of its own here.
        if not 16 <= len(name := request.headers.get("x-tab", "")) <= 100:
            return responses.PlainTextResponse("The request names no tab.", 400)
        tab, action = desk.tab(name), request.path_params["action"]
        if action == "upload":
            return responses.Response(
                status_code=200 if await _receive(request, desk, tab) else 400
            )
        try:
            asked = await _read(request)
        except (ValueError, RecursionError, requests.ClientDisconnect):
            return responses.PlainTextResponse("The request cannot be read.", 400)
        panel, sentence = asked.get("panel"), str(asked.get("sentence", ""))
        if action == "ask" and panel == "grounding":
            desk.ground(tab, sentence, bool(asked.get("subject")))
        elif action == "ask":
            desk.search(tab, sentence, _HITS)
        elif action == "cancel" and panel in PANELS:
            tab.panels[panel].cancel()
        elif action == "example":
            tab.take(Upload(example))
        elif action == "unreadable":
            tab.take(None, error=f"The browser cannot read {asked.get('name')}. Choose it again.")
        elif action == "too-large":
            most = f"{limits.UPLOAD_BYTES / 2**30:g} GiB"
            tab.take(None, error=f"{asked.get('name')} is over the limit of {most}.")
        elif action == "leave":
            desk.leave(name)
        # Escaped, since a file's name need not be valid text.
        return responses.Response(json.dumps(tab.state()), media_type="application/json")

    def send(request: requests.Request) -> responses.Response:
        if not login.admits(request):
            return responses.PlainTextResponse("Log in first.", 401)
        shelf = desk.shelves.find(request.path_params["token"])
        try:
            path = shelf.get(request.path_params["name"]) if shelf else None
        except (UserError, OSError) as error:
            return responses.PlainTextResponse(str(error).encode(errors="replace"), 410)
        if not path:
            return responses.PlainTextResponse("This result is no longer kept.", 404)
        # The task holds the shelf, and so its files, until the last byte is sent.
        return responses.FileResponse(path, background=background.BackgroundTask(id, shelf))

    return [
        routing.Route("/tab/{action}", act, methods=["POST"]),
        routing.Route(result_store.ROUTE, send),
    ]


async def _read(request: requests.Request) -> dict[str, Any]:
    content = b""
    async for chunk in request.stream():
        limits.check(len(content := content + chunk), _LONGEST_REQUEST, "it has {} bytes")
    if not isinstance(asked := json.loads(content), dict):
        raise UserError("It is no object.")
    return asked


async def _receive(request: requests.Request, desk: SessionManager, tab: Tab) -> bool:
    """Makes the request's body the tab's video. Its panel tells of a fault."""
    tab.take(None)
    name = pathlib.PurePath(request.query_params.get("name", "").replace("\0", "")).name
    name = name.encode(errors="replace")[-200:].decode(errors="ignore").lstrip(".") or "video"
    folder = tempfile.TemporaryDirectory(dir=desk.scratch)
    try:
        stated = int(request.headers.get("content-length", 0))
        limits.check(stated, limits.UPLOAD_BYTES, "The video has {} bytes")
        with (path := pathlib.Path(folder.name, name)).open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
                limits.check(file.tell(), limits.UPLOAD_BYTES, "The video has over {} bytes")
    except (UserError, OSError, requests.ClientDisconnect) as error:
        folder.cleanup()
        if not isinstance(error, requests.ClientDisconnect):  # The page then sends it again.
            tab.take(None, error=getattr(error, "strerror", None) or str(error))
        return False
    tab.take(Upload(path, folder))
    return True
