"""Files behind the URLs that a user names, read through fsspec with retries.

A failure here is never a BadExample: the data is not at fault, and leaving it out would change the run.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import unquote

from samestep.readers.io.paths import expand_braces, is_hidden
from samestep.utils.cores import map_ahead
from samestep.utils.errors import RunError, UserError, require

T = TypeVar("T")
REQUESTS = 32  # in flight at once
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://([^/?]*)")
_WEB = ("http", "https")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
# What the file systems call the fields that change when a file is written again.
_VERSIONS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "blob_id", "mtime", "modify", "created")
_BLOCK = 4 << 20
_DEEPEST = 16
_RETRY_SECONDS, _FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 0.25, 15.0


class NotFound(UserError):
    """The server answered, and has no such file."""


class _MayPass(Exception):
    """A failure that another attempt may not meet."""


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
        return f"{self.url} {self.size} {self.version}" if self.version else None

    @property
    def suits_small_reads(self) -> bool:
        """The Hub limits the number of requests, and one for each image would pass that limit in a minute."""
        return _protocol(self.url) != "hf"

    def serves_ranges(self) -> bool:
        """A web server may ignore the request for a part, and send all of the file."""
        if not self.size or _protocol(self.url) not in _WEB:
            return self.size is not None
        return len(_retrying(self.url, lambda system: system.cat_file(self.url, start=0, end=1))) == 1

    def open(self, mode: str = "rb", buffering: int = _BLOCK) -> BinaryIO:
        """As `Path.open`, for reading bytes. It needs `serves_ranges`.

        Each block is a request of its own, so a dropped connection costs one block and not the file.
        """
        from fsspec.spec import AbstractBufferedFile

        size, cache_type = self.size or 0, "readahead" if buffering else "none"
        system = SimpleNamespace(cat_file=lambda url, start, end: read_range(url, start, min(end, size) - start))
        return cast(BinaryIO, AbstractBufferedFile(system, self.url, mode, buffering, cache_type=cache_type, size=size))

    def save(self, path: Path) -> None:
        def fetch(system: Any) -> None:
            system.get_file(self.url, str(path))
            if self.size is not None and path.stat().st_size != self.size:
                raise ConnectionError(f"it gave {path.stat().st_size:,} of {self.size:,} bytes")

        path.parent.mkdir(parents=True, exist_ok=True)
        _retrying(self.url, fetch)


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
    def fetch(system: Any) -> bytes:
        # The Hub's file system would read megabytes ahead, and drop them.
        settings = {"cache_type": "none"} if _protocol(url) == "hf" else {}
        data = system.cat_file(url, start=start, end=start + size, **settings)
        if len(data) != size:
            raise ConnectionError(f"it gave {len(data):,} bytes where {size:,} were asked for")
        return bytes(data)

    return _retrying(url, fetch) if size else b""


def read_whole(url: str) -> bytes:
    return bytes(_retrying(url, lambda system: system.cat_file(url)))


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
    info = _retrying(url, lambda system: system.info(url))
    return RemoteFile(url, info.get("size"), " ".join(str(info[name]) for name in _VERSIONS if info.get(name)), below)


def _retrying(url: str, action: Callable[[Any], T]) -> T:
    from tenacity import RetryError, Retrying, retry_if_exception_type, wait_exponential
    from tenacity.stop import stop_after_attempt, stop_after_delay

    def attempt() -> T:
        try:
            return action(_file_system(url))
        except (UserError, MemoryError):
            raise
        except Exception as error:  # The file systems' errors share no base class.
            raise _MayPass(_cause(url, error)) from None

    patience = _patience()
    # A first attempt that timed out has used up the time, and still deserves another.
    stop = stop_after_delay(patience) & stop_after_attempt(2 if patience else 1)
    pauses = wait_exponential(_FIRST_PAUSE, max=min(_LONGEST_PAUSE, patience))
    try:
        return Retrying(stop=stop, wait=pauses, retry=retry_if_exception_type(_MayPass))(attempt)
    except RetryError as error:
        cause = error.last_attempt.exception()
        raise RunError(
            f"{shown(url)} could not be read in {patience:g} seconds of retries ({cause}). Run the same command "
            "again when it can be reached; SAMESTEP_RETRY_SECONDS sets how long to keep trying."
        ) from None


def _cause(url: str, error: BaseException) -> str:
    """Raises what another attempt would not change."""
    if isinstance(error, OSError) and error.filename and not is_url(str(error.filename)) and error.errno != 2:
        raise error  # of the local disk
    # fsspec's HTTP file system reports every failure to describe a file as FileNotFoundError.
    if _protocol(url) in _WEB and isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    text = f"HTTP {status}" if status else f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    text = re.sub(r"\?\S+", "", text.replace(url, shown(url))).removesuffix(": ")
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        raise NotFound(f"{shown(url)} does not exist. Check the URL.") from None
    if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
        raise UserError(f"{shown(url)} may not be read ({text}). Check the credentials for it.") from None
    if isinstance(error, ValueError) and not status:
        raise UserError(f"{shown(url)} cannot be read ({text}). Check the URL.") from None
    return text


def _patience() -> float:
    seconds = os.environ.get("SAMESTEP_RETRY_SECONDS") or str(_RETRY_SECONDS)
    if not re.fullmatch(r"\d+(\.\d*)?", seconds):
        raise UserError(f"SAMESTEP_RETRY_SECONDS must be a number of seconds, not '{seconds}'.")
    return float(seconds)


def _protocol(url: str) -> str:
    return url.partition("://")[0]


def _file_system(url: str) -> Any:
    match = _URL.match(url)
    assert match is not None
    return _connected(match[1], match[2], os.getpid())


@cache
def _connected(protocol: str, host: str, process: int) -> Any:
    """One for each process. A forked worker must neither use its parent's nor close it, so all are kept for good."""
    import fsspec

    # gcsfs would ask for a bucket's type over gRPC, which may hang in a forked loader worker.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    if package := _PACKAGES.get(protocol):
        module = require(package, package, f"Reading {protocol}:// URLs")
    settings = {}
    if protocol in _WEB:
        # aiohttp's own default ignores proxy settings, and ends any download after five minutes.
        client = {"trust_env": True, "timeout": module.ClientTimeout(sock_connect=15, sock_read=60)}
        settings["client_kwargs"] = client | fsspec.config.conf.get(protocol, {}).get("client_kwargs", {})
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise UserError(f"Reading {protocol}:// URLs needs another package: {error}") from None
    except ValueError:
        raise UserError(f"{protocol}:// is no known kind of URL. Use s3://, gs://, https:// or hf://.") from None
    return fsspec.core.url_to_fs(f"{protocol}://{host}", **settings)[0]
