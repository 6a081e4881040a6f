"""Who may use the app. Only an address that other machines cannot reach needs no login."""

import ipaddress
import os
import secrets
from typing import Any

USER = "omnistvg"
PASSWORD_VARIABLE = "OMNISTVG_PASSWORD"


def for_host(host: str) -> tuple[str, str] | None:
    """Returns the user's name and the password, if that address needs them."""
    if password := os.environ.get(PASSWORD_VARIABLE):
        return USER, password
    return None if _is_loopback(host) else (USER, secrets.token_urlsafe(16))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def admits(request: Any) -> bool:
    """Gradio guards only its own routes. This holds another to the same login."""
    app = request.app
    return app.auth is None or any(token in app.tokens for token in request.cookies.values())
