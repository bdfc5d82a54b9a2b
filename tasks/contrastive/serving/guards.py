"""What every request passes first: whom it names, where it comes from, and its size."""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
# The page loads nothing from elsewhere and runs no script but its own, and no other page may embed or frame anything.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_DISCARDING_SECONDS = 2


def refusal(status: int, message: str) -> JSONResponse:
    """In OpenAI's shape, which its clients show."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    printable = message.encode(errors="backslashreplace").decode()
    return JSONResponse({"error": {"message": printable, "type": kind, "param": None, "code": None}}, status)


@dataclass(frozen=True)
class Hosts:
    """The names that the server answers to. Any other may be a web page's own, which it has pointed at this machine."""

    names: frozenset[str]
    any_address: bool

    @classmethod
    def of(cls, host: str, address: str, others: Sequence[str] = ()) -> "Hosts":
        """`host` is what the user asked to listen on, and `address` what that has turned out to be."""
        bound = ipaddress.ip_address(address)
        own = [socket.gethostname(), f"{socket.gethostname()}.local"] if not bound.is_loopback else []
        names = ["localhost", "127.0.0.1", "::1", host, address, *own, *(_name_in(each) or each for each in others)]
        return cls(frozenset(name.lower() for name in names if name), bound.is_unspecified)

    def allows(self, host: str) -> bool:
        if (name := _name_in(host)) in self.names:
            return True
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return self.any_address
        return False

    def allows_origin(self, origin: str, host: str) -> bool:
        place = origin.partition("://")[2]
        return place.lower() == host.lower() or _name_in(place) in self.names


def _name_in(host: str) -> str:
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2]).removesuffix(".") if found else ""


@dataclass
class Guard:
    app: ASGIApp
    hosts: Hosts
    most_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, received = Headers(scope=scope), 0

        async def counting() -> Message:
            """A chunked body does not say its length."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.most_bytes:
                if message.get("more_body"):
                    await _discard_body(receive)
                raise HTTPException(413, self._too_large())
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if fault := self._fault(headers):
            if "expect" not in headers:
                await _discard_body(receive)
            return await refusal(*fault)(scope, receive, with_headers)
        return await self.app(scope, counting, with_headers)

    def _fault(self, headers: Headers) -> tuple[int, str] | None:
        host, origin, length = headers.get("host", ""), headers.get("origin"), headers.get("content-length", "")
        if not self.hosts.allows(host):
            return 400, f"This server does not answer to the name {host[:100]!r}. Add it with --allowed_hosts."
        if origin is not None and not self.hosts.allows_origin(origin, host):
            return 403, f"This server does not answer pages of {origin[:100]!r}. Add the name with --allowed_hosts."
        return (413, self._too_large()) if length.isdecimal() and int(length) > self.most_bytes else None

    def _too_large(self) -> str:
        return f"The request is over the limit of {self.most_bytes / 2**20:g} MB. Send less, or raise --max_request_mb."


async def _discard_body(receive: Receive) -> None:
    """Most clients read the answer only once they have sent everything, and would see a broken connection."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DISCARDING_SECONDS):
            while (await receive()).get("more_body"):
                pass
