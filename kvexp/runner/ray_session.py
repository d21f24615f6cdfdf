"""Join a Ray cluster, or start an instance that no other machine can reach."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from urllib.parse import urlsplit

from kvexp.environment import environment
from kvexp.errors import KvexpError

CONNECT_SECONDS = 10
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Despite its name, this keeps Ray on the loopback address on Linux too.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def require_ray(address: str | None) -> None:
    """Fails in seconds, where Ray would keep trying for minutes."""
    if find_spec("ray") is None:
        raise KvexpError("executor=ray needs Ray, which is not installed: pip install -e '.[ray]'")
    if address in (None, "auto"):
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("give host:port, or auto")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KvexpError(f"executor.address={address}: cannot reach a Ray cluster ({reason})") from None


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """A session that the caller has opened already is used, and left open."""
    with ExitStack() as stack:
        stack.enter_context(environment(_QUIET | ({} if address else _LOOPBACK)))
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            try:
                with _own_sigterm():
                    _init(address)
            except (OSError, RuntimeError, ValueError) as error:
                what = f"join the Ray cluster at {address}" if address else "start Ray"
                raise KvexpError(f"cannot {what}: {error}") from error
        yield


def _init(address: str | None) -> None:
    import ray

    if address:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        return
    with _kept_local():
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            object_store_memory=2**29,  # only rows and results pass through it; the default is 30% of the machine
        )


@contextmanager
def _kept_local() -> Iterator[None]:
    """All that kvexp needs of Ray's insides: neither has a public switch. If one moves, Ray does not start."""
    from ray._private import node, ray_constants

    listens_widely, start_api_server = ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server
    ray_constants.ENABLE_RAY_CLUSTER = False  # read from `_LOOPBACK` on import, which may have come earlier
    # Even with the dashboard and usage statistics off, that server would query cloud metadata addresses.
    node.Node.start_api_server = lambda *arguments, **options: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = listens_widely
        node.Node.start_api_server = start_api_server  # type: ignore[method-assign]


@contextmanager
def _own_sigterm() -> Iterator[None]:
    """Ray installs a handler that exits without a word."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
