"""The socket that the server listens on. It is taken before the model is opened, so that a busy port costs no wait."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from samestep.utils.errors import UserError


def reserve(host: str, port: int) -> socket.socket:
    """Bound, and not yet listening: until the server is ready, a client is refused and not kept waiting."""
    with explaining_address(host, port):
        found = socket.getaddrinfo(host.strip("[]") or "127.0.0.1", port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        reserved = socket.socket(family, kind, protocol)
        try:
            # Or a restart would have to wait a minute for its port. On Windows this would take another's port.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            reserved.bind(address)
        except OSError:
            reserved.close()
            raise
    return reserved


@contextmanager
def explaining_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        number, cause = getattr(error, "errno", None), getattr(error, "strerror", error)
        if number in (errno.EADDRINUSE, errno.EACCES):
            raise UserError(f"--port {port} cannot be used: {cause}. Name another, or 0 for any free one.") from None
        raise UserError(f"--host {host} is no address of this machine ({cause}). Try 127.0.0.1.") from None


def is_loopback(reserved: socket.socket) -> bool:
    return ipaddress.ip_address(reserved.getsockname()[0]).is_loopback


def url_of(reserved: socket.socket) -> str:
    address, port = reserved.getsockname()[:2]
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://{f'[{name}]' if ':' in name else name}:{port}"
