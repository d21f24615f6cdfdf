"""`python -m kvexp ui`."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.errors import KvexpError

if TYPE_CHECKING:
    from rich.console import Console

FIRST_PORT = 5000


def ui(output_dir: Path, port: int | None, console: "Console") -> None:
    from kvexp.results.console import say
    from kvexp.results.mlflow.server import serve

    def announce(link: str) -> None:
        say(console, f"MLflow is at {link}")
        say(console, "Ctrl-C stops it.")

    with _listener(port) as listener, suppress(KeyboardInterrupt):
        say(console, "Starting MLflow...")
        serve(output_dir, listener, announce)


def _listener(wanted: int | None) -> socket.socket:
    """Held from here on, so that a second command takes another port."""
    reason = None
    for port in range(FIRST_PORT, FIRST_PORT + 100) if wanted is None else [wanted]:
        try:
            return socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            reason = error
    raise KvexpError(f"Cannot listen on port {port}: {reason}. Choose another with --port.")
