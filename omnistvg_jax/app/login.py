"""The app's login, which is required unless it listens on a loopback address."""

import ipaddress
import os
import secrets
from typing import Any

USER = "omnistvg"
PASSWORD_VARIABLE = "OMNISTVG_PASSWORD"


def credentials_for(host: str) -> tuple[str, str] | None:
    """Returns the user name and the password, or None if no login is needed."""
    if password := os.environ.get(PASSWORD_VARIABLE):
        return USER, password
    return None if _is_loopback(host) else (USER, secrets.token_urlsafe(16))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_logged_in(request: Any) -> bool:
    """Applies Gradio's login to a route of ours, since Gradio protects only its own."""
    app = request.app
    return app.auth is None or any(token in app.tokens for token in request.cookies.values())
