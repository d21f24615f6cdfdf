"""`MLFLOW_TRACKING_URI`, and keeping its secrets out of messages."""

import os
import re
from urllib.parse import quote, unquote

from kvexp.errors import KvexpError

# Lenient, since a password may hold anything: it runs to the last @. A file's address has no host, and so no user.
_PARTS = re.compile(
    r"(?P<scheme>[\w+.-]+://)?(?:(?P<user>(?!/)(?:[^?#]*:.*|[^?#/]*))@)?(?P<place>[^?#]*).?(?P<query>.*)", re.DOTALL
)
_SHORTEST_SECRET = 4  # hiding `1` of `?v=1` wherever it occurs would garble the message


def server_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def public_uri() -> str:
    """Without user, password or query."""
    parts = _parts()
    return parts["scheme"] + ("***" if "?" in parts["user"] else parts["place"])  # that @ may be a token's


def check_uri() -> None:
    """An HTTP client would take the start of such a password for the host, and send the rest there."""
    parts = _parts()
    if parts["scheme"].lower().startswith("http") and re.search(r"[/?#\\]", parts["user"]):
        raise KvexpError("the password in MLFLOW_TRACKING_URI must spell / as %2F, ? as %3F, # as %23 and \\ as %5C")


def without_secrets(text: str) -> str:
    if not (uri := server_uri()):
        return text
    parts = _parts()
    text = text.replace(uri, public_uri())
    if parts["user"]:
        text = text.replace(f"{parts['user']}@", "")
    name, colon, password = parts["user"].partition(":")
    values = [pair.partition("=")[2] or pair for pair in re.split(r"[&#;]", parts["query"])]
    secrets = [password if colon else name, *re.split(r"[/?#@]", password), parts["query"], *values]
    secrets += [os.environ.get(f"MLFLOW_TRACKING_{name}", "") for name in ("PASSWORD", "TOKEN")]
    spellings = {spelling for secret in secrets for spelling in (secret, unquote(secret), quote(secret))}
    for secret in sorted(spellings, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _parts() -> dict[str, str]:
    found = _PARTS.match(server_uri() or "")
    return found.groupdict("") if found else {}
