"""The options of the server itself."""

from dataclasses import dataclass

from samestep.utils.options import OptionGroup, option


@dataclass(kw_only=True)
class ServerOptions(OptionGroup):
    port: int = option(8000, least=0, most=65535)
    """0 takes any free one."""
    host: str = "127.0.0.1"
    """The address to listen on. The default is for this machine alone, and 0.0.0.0 for anybody who can reach it."""
    allowed_hosts: tuple[str, ...] = ()
    """More names to answer to, such as a proxy's. Requests with any other Host header are refused."""
    max_request_mb: float = option(32.0, above=0, most=2**12)
    """The largest request, in megabytes."""
    batch_size: int = option(64, least=1, is_size=True)
    """The most images or queries that the model takes at once."""
