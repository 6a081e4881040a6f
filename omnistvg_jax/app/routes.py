"""The HTTP routes that `page.js` calls. They use Starlette, which Gradio installs."""

import json
import pathlib
import tempfile
from typing import Any

from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from omnistvg_jax.app import login, sessions
from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError

_MAX_JSON_BYTES = 2**20


def build(manager: sessions.SessionManager, example_video: pathlib.Path) -> list[Route]:
    async def handle_action(request: Request) -> Response:
        if not login.is_logged_in(request):
            return PlainTextResponse("Log in first.", 401)
        # Another site cannot send a custom header, so this also prevents cross-site requests.
        if not 16 <= len(session_id := request.headers.get("x-session", "")) <= 100:
            return PlainTextResponse("The request names no session.", 400)
        session, action = manager.get(session_id), request.path_params["action"]
        if action == "upload":
            return await _receive_upload(request, session, manager.scratch)
        try:
            body = await _read_json(request)
        except (ValueError, RecursionError, ClientDisconnect):
            return PlainTextResponse("The request cannot be read.", 400)
        panel, sentence = body.get("panel"), str(body.get("sentence", ""))
        if action == "submit" and panel == "grounding":
            options = {name: bool(body.get(name)) for name in ("subject", "masks", "by_hand")}
            manager.ground(session, sentence, **options)
        elif action == "click":
            manager.click(session, body)
        elif action == "submit" and panel == "reviewing":
            manager.review(session, sentence)
        elif action == "submit":
            manager.search(session, sentence)
        elif action == "cancel" and panel in sessions.PANELS and session.panels[panel].is_busy:
            session.panels[panel].cancel()
        elif action == "example":
            session.set_upload(sessions.Upload(example_video))
        elif action == "upload-failed":
            session.set_upload(None, error=str(body.get("error")))
        elif action == "leave":
            manager.get(session_id, lifetime=sessions.RELOAD_SECONDS)
        # Unlike `JSONResponse`, this escapes a file name that is not valid Unicode.
        return Response(json.dumps(session.to_json()), media_type="application/json")

    def send_file(request: Request) -> Response:
        if not login.is_logged_in(request):
            return PlainTextResponse("Log in first.", 401)
        files = manager.results.get(request.path_params["token"])
        try:
            path = files.get(request.path_params["name"]) if files else None
        except (UserError, OSError) as error:
            return PlainTextResponse(str(error).encode(errors="replace"), 410)
        if not path:
            return PlainTextResponse("This result is no longer kept.", 404)
        # The task's reference keeps the files alive until the last byte is sent.
        return FileResponse(path, background=BackgroundTask(id, files))

    return [
        Route("/session/{action}", handle_action, methods=["POST"]),
        Route("/files/{token}/{name:path}", send_file),
    ]


async def _read_json(request: Request) -> dict[str, Any]:
    content = b""
    async for chunk in request.stream():
        limits.check(len(content := content + chunk), _MAX_JSON_BYTES, "it has {} bytes")
    if not isinstance(body := json.loads(content), dict):
        raise UserError("The request is not a JSON object.")
    return body


async def _receive_upload(
    request: Request, session: sessions.Session, scratch: pathlib.Path
) -> Response:
    """Saves the request's body as the session's video. An error is shown in its panel."""
    session.set_upload(None)
    name = pathlib.PurePath(request.query_params.get("name", "").replace("\0", "")).name
    name = name.encode(errors="replace")[-200:].decode(errors="ignore").lstrip(".") or "video"
    folder = tempfile.TemporaryDirectory(dir=scratch)
    try:
        declared_size = int(request.headers.get("content-length", 0))
        limits.check(declared_size, limits.UPLOAD_BYTES, "The video has {} bytes")
        with (path := pathlib.Path(folder.name, name)).open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
                limits.check(file.tell(), limits.UPLOAD_BYTES, "The video has over {} bytes")
    except (UserError, OSError, ClientDisconnect) as error:
        folder.cleanup()
        if not isinstance(error, ClientDisconnect):  # After a disconnection, the page retries.
            session.set_upload(None, error=getattr(error, "strerror", None) or str(error))
        return Response(status_code=400)
    session.set_upload(sessions.Upload(path, folder))
    return Response()
