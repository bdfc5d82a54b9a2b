"""Files behind the URLs that a user names, read through fsspec with retries.

A failure here is never a BadExample: the data is not at fault, and leaving it out would change the run.
"""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import unquote

from samestep.readers.io.paths import ends_a_line, expand_braces, is_hidden
from samestep.readers.io.stalls import silent_seconds, unless_stalled
from samestep.utils.cores import map_ahead
from samestep.utils.errors import Truncated, UserError, require
from samestep.utils.files import checksum
from samestep.utils.outages import Unavailable, patiently

T = TypeVar("T")
REQUESTS = 32  # in flight at once
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://([^/?]*)")
_WEB = ("http", "https")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
# What the file systems call the fields that change when a file is written again.
_VERSIONS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "blob_id", "mtime", "modify", "created")
_BLOCK = 4 << 20
_DEEPEST = 16
_A_PAGE = "the server answers with a web page"
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|!--|html|head|body|title|meta|h1|\?xml)", re.IGNORECASE)
_TEXT_TABLES = (".csv", ".tsv", ".tab", ".txt")  # formats that have no mark of their end


class NotFound(UserError):
    """The server answered, and has no such file."""


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int | None
    version: str  # empty if the server does not say when the file changes
    below: str  # its path under the folder that was named, or else its name

    def __str__(self) -> str:
        return shown(self.url)

    @property
    def name(self) -> str:
        return self.below.rpartition("/")[2]

    @property
    def stamp(self) -> str | None:
        return f"{self.url} {self.size} {self.version}" if self.version and self.size is not None else None

    @property
    def suits_small_reads(self) -> bool:
        """The Hub limits the number of requests, and one for each image would pass that limit in a minute."""
        return _protocol(self.url) != "hf"

    def serves_ranges(self) -> bool:
        """A web server may ignore the request for a part, and send all of the file."""
        if not self.size or _protocol(self.url) not in _WEB:
            return self.size is not None

        def ask(system: Any) -> bool:
            data = system.cat_file(self.url, start=0, end=1)
            if len(data) not in (1, self.size):
                raise ConnectionError(_wrong_answer(data, 1))
            return len(data) == 1

        return _retrying(self.url, ask, self.size, was_there=True)

    def wait_until_unchanged(self) -> None:
        """Raises unless the server, now or soon, has the file at the size that it was listed with."""

        def compare(system: Any) -> None:
            # A page that is made on request, such as a sheet's export, has a new date each time.
            if _described(system, self.url, self.below).size != self.size:
                raise ConnectionError("it has changed since the command began")

        _retrying(self.url, compare, was_there=True)

    def open(self, mode: str = "rb", buffering: int = _BLOCK) -> BinaryIO:
        """As `Path.open`, for reading bytes. It needs `serves_ranges`.

        Each block is a request of its own, so a dropped connection costs one block and not the file.
        """
        from fsspec.spec import AbstractBufferedFile

        size, cache_type = self.size or 0, "readahead" if buffering else "none"
        system = SimpleNamespace(cat_file=lambda url, start, end: read_range(url, start, min(end, size) - start))
        return cast(BinaryIO, AbstractBufferedFile(system, self.url, mode, buffering, cache_type=cache_type, size=size))

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.size is not None:
            self._download(path)
            return
        # Without a length or chunks, a dropped connection looks like the file's end. It seldom drops twice alike.
        seen: set[object] = set()

        def until_two_agree() -> bool:
            for _ in range(1 if seen else 2):
                if self._download(path):
                    return True
                if (digest := checksum(path)) in seen:
                    return False
                seen.add(digest)
            raise Unavailable(str(self), "its server states no length, and each download differs")

        is_framed = patiently(until_two_agree, passing=())
        if not is_framed and self.name.lower().endswith(_TEXT_TABLES) and not ends_a_line(path):
            raise Truncated(
                f"{self} seems cut short: it stops within a line, and its server states no length. Try again, or "
                "download it, check its end, and name the copy."
            )

    def _download(self, path: Path) -> bool:
        """Says whether the answer marked its own end."""
        is_framed = _protocol(self.url) not in _WEB

        async def note_framing(response: Any) -> None:
            nonlocal is_framed
            is_framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers

        def attempt() -> None:
            # A request that was given up may still write, so each has a file of its own.
            own = path.with_name(f".{os.urandom(4).hex()}")
            own.touch()
            settings = {"raise_for_status": note_framing} if _protocol(self.url) in _WEB else {}

            def fetch(system: Any) -> None:
                system.get_file(self.url, str(own), **settings)
                with own.open("rb") as file:
                    head = file.read(256)
                if self.size not in (None, size := own.stat().st_size):
                    raise ConnectionError(_wrong_answer(head, self.size or 0, size))
                if self.size is None and _is_page(head, self.url):
                    raise ConnectionError(_A_PAGE)

            try:
                _attempt(self.url, fetch, self.size or _BLOCK, True, lambda: own.stat().st_size)
                own.replace(path)
            finally:
                own.unlink(missing_ok=True)

        patiently(attempt, passing=())
        return is_framed


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def shown(url: str) -> str:
    """Without a password or a signature, since messages go to logs."""
    url = re.sub(r"(?<=://)[^/@]*@", "", url, count=1) if _protocol(url) != "hf" else url
    return url.partition("?")[0] if _protocol(url) in _WEB else url


def find_files(pattern: str, choose: Callable[[list[str]], list[str]] = list) -> list[RemoteFile]:
    """What a URL with braces or `*` names. Of the paths under a folder, `choose` picks those that are wanted."""
    named = [each for url in expand_braces(pattern) for each in _named(url, choose)]
    _retrying(named[0][0], lambda system: None)  # connects, before threads race to do so
    return list(map_ahead(lambda each: _describe(*each), named, REQUESTS if named[1:] else 0, REQUESTS))


def read_range(url: str, start: int, size: int) -> bytes:
    """Of a file that has been listed."""

    def fetch(system: Any) -> bytes:
        # The Hub's file system would read megabytes ahead, and drop them.
        settings = {"cache_type": "none"} if _protocol(url) == "hf" else {}
        data = system.cat_file(url, start=start, end=start + size, **settings)
        if len(data) != size:
            raise ConnectionError(_wrong_answer(data, size))
        return bytes(data)

    return _retrying(url, fetch, size, was_there=True) if size else b""


def read_whole(url: str) -> bytes:
    def fetch(system: Any) -> bytes:
        data = system.cat_file(url)
        if _is_page(data, url):
            # Scrapers save error pages as images. The server then calls them images, and they stay as they are.
            if system.info(url).get("mimetype") == "text/html":
                raise ConnectionError(_A_PAGE)
            data = system.cat_file(url)
        return bytes(data)

    return _retrying(url, fetch, _BLOCK)


def _is_page(data: bytes, url: str = "") -> bool:
    is_meant = url.partition("?")[0].lower().endswith((".html", ".htm", ".xml", ".svg"))
    return not is_meant and _PAGE_START.match(data[:256]) is not None


def _wrong_answer(data: bytes, wanted: int, given: int | None = None) -> str:
    return _A_PAGE if _is_page(data) else f"it gave {given or len(data):,} bytes where {wanted:,} were asked for"


def _named(url: str, choose: Callable[[list[str]], list[str]]) -> list[tuple[str, str]]:
    """Each file's URL, and its path under the folder that was named."""
    from fsspec.utils import glob_translate

    address = url.partition("?")[0] if _protocol(url) in _WEB else url
    if "*" in address:
        folder = address.partition("*")[0].rpartition("/")[0]
        wanted = address[len(folder) + 1 :]
        below = _walk(folder, _DEEPEST if "**" in wanted else wanted.count("/"))
        names = sorted(filter(re.compile(glob_translate(wanted)).match, below))
        found = [(f"{folder}/{name}", name.rpartition("/")[2]) for name in names]
    elif _is_folder(address):
        folder = address.rstrip("/")
        found = [(f"{folder}/{name}", name) for name in choose(list(_walk(folder, _DEEPEST)))]
    else:
        found = [(url, address.rpartition("/")[2])]
    if not found:
        raise NotFound(f"No data files were found at {shown(url)}. Check the URL.")
    return [(each, unquote(name) if _protocol(url) in _WEB else name) for each, name in found]


def _is_folder(url: str) -> bool:
    if url.endswith("/") or re.search(r"[^/]/[^/]+\.[A-Za-z]\w{1,6}$", url):
        return url.endswith("/")
    info = _retrying(url, lambda system: system.info(url))
    return bool(info["type"] == "directory" or info.get("mimetype") == "text/html")


def _walk(folder: str, depth: int) -> Iterator[str]:
    """In the order of `paths.walk`. fsspec's own walk would skip a subfolder that fails to list."""
    address = f"{folder}/" if _protocol(folder) in _WEB else folder
    listing = _retrying(address, lambda system: system.ls(address, detail=True))
    # An object store lists a folder's own marker, and a web server's index links to its other sort orders.
    own = {each["name"].rstrip("/") for each in listing if folder.endswith(f"/{each['name'].strip('/')}")}
    kinds = {each["name"].rstrip("/"): each["type"] for each in listing if "?" not in each["name"]}
    names = sorted((name.rpartition("/")[2], kind) for name, kind in kinds.items() if name not in {folder, *own})
    yield from (name for name, kind in names if kind != "directory" and not is_hidden(name))
    for name, kind in names if depth else ():
        if kind == "directory" and not is_hidden(name):
            yield from (f"{name}/{rest}" for rest in _walk(f"{folder}/{name}", depth - 1))


def _describe(url: str, below: str) -> RemoteFile:
    if below.startswith("/") or {"", ".", ".."} & set(re.split(r"[/\\]", below)):
        raise UserError(f"{shown(url)} has a name that no file can have here. Rename it, or name the files to read.")
    return _retrying(url, lambda system: _described(system, url, below))


def _described(system: Any, url: str, below: str) -> RemoteFile:
    info = system.info(url)
    # Some servers call every file a page, so its start decides.
    if info.get("mimetype") == "text/html" and _is_page(system.cat_file(url, start=0, end=256), url):
        raise ConnectionError(_A_PAGE)
    return RemoteFile(url, info.get("size"), " ".join(str(info[name]) for name in _VERSIONS if info.get(name)), below)


def _retrying(url: str, action: Callable[[Any], T], size: int = 0, was_there: bool = False) -> T:
    """`action` asks for about `size` bytes. If the file `was_there`, even "not found" and "forbidden" may pass."""
    return patiently(partial(_attempt, url, action, size, was_there), passing=())


def _attempt(url: str, action: Callable[[Any], T], size: int, was_there: bool, progress: Callable[[], int] = int) -> T:
    try:
        return unless_stalled(partial(action, _file_system(url)), size, progress)
    except (UserError, MemoryError, CancelledError):
        raise
    except Exception as error:  # The file systems' errors share no base class.
        raise Unavailable(shown(url), _cause(url, error, was_there)) from None


def _cause(url: str, error: BaseException, was_there: bool) -> str:
    """Raises what another attempt would not change."""
    if isinstance(error, OSError) and error.filename and not is_url(str(error.filename)) and error.errno != 2:
        raise error  # of the local disk
    # fsspec's HTTP file system reports every failure to describe a file as FileNotFoundError.
    if _protocol(url) in _WEB and isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    if type(error) is ConnectionError and error.args:
        return str(error)
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    text = f"HTTP {status}" if status else f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    text = re.sub(r"\?\S+", "", text.replace(url, shown(url))).removesuffix(": ")
    if isinstance(error, TimeoutError):
        return "the server does not answer"
    if was_there:
        return "it has disappeared" if isinstance(error, FileNotFoundError) else text
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        raise NotFound(f"{shown(url)} does not exist. Check the URL.") from None
    if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
        raise UserError(f"{shown(url)} may not be read ({text}). Check the credentials for it.") from None
    if isinstance(error, ValueError) and not status:
        raise UserError(f"{shown(url)} cannot be read ({text}). Check the URL.") from None
    return text


def _protocol(url: str) -> str:
    return url.partition("://")[0]


def _file_system(url: str) -> Any:
    match = _URL.match(url)
    assert match is not None
    return _connected(match[1], match[2], os.getpid(), silent_seconds())


@cache
def _connected(protocol: str, host: str, process: int, timeout: float) -> Any:
    """One for each process. A forked worker must neither use its parent's nor close it, so all are kept for good."""
    import fsspec

    # gcsfs would ask for a bucket's type over gRPC, which may hang in a forked loader worker.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    if package := _PACKAGES.get(protocol):
        module = require(package, package, f"Reading {protocol}:// URLs")
    settings = {}
    if protocol in _WEB:
        # aiohttp's own default ignores proxy settings, and ends any download after five minutes.
        client = {"trust_env": True, "timeout": module.ClientTimeout(sock_connect=timeout, sock_read=timeout)}
        settings["client_kwargs"] = client | fsspec.config.conf.get(protocol, {}).get("client_kwargs", {})
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise UserError(f"Reading {protocol}:// URLs needs another package: {error}") from None
    except ValueError:
        raise UserError(f"{protocol}:// is no known kind of URL. Use s3://, gs://, https:// or hf://.") from None
    return fsspec.core.url_to_fs(f"{protocol}://{host}", **settings)[0]
