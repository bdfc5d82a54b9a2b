"""A URL may hold a password, a token or a signature, which nothing that samestep stores or logs may repeat."""

import re
from typing import Any

REDACTED = "REDACTED"
# On the web a user's name alone may be a token. Elsewhere it may name a container, and on the Hub `@` gives a revision.
_USER = re.compile(r"(?i)(\bhttps?://)[^\s/?#]*@|((?<!\bhf)://)[^\s/:?#]*:[^\s/]*@")
# In other kinds of URL, a `?` is a query only before `NAME=`; otherwise it is a pattern's wildcard.
_QUERY = re.compile(r"""(?i)(\bhttps?://[^\s?]{0,4096}\?|://[^\s?]{0,4096}\?(?=[\w.-]+=))[^\s'"`]*[^\s'"`.,;:)]""")
_URL_OPTION = re.compile(r"(\w[\w.-]*=)?[A-Za-z][\w+.:-]*://\S*")


def redacted(text: str) -> str:
    """With REDACTED for the user and the query of each URL in it."""
    if "://" not in text:
        return text
    return _QUERY.sub(rf"\1{REDACTED}", _USER.sub(rf"\1\2{REDACTED}@", text))


def redacted_options(value: Any) -> Any:
    """Of options, or of one's value. A text that only mentions a URL, as a prompt may, stays as it is."""
    if isinstance(value, dict):
        return {name: redacted_options(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_options(each) for each in value]
    return redacted(value) if isinstance(value, str) and _URL_OPTION.match(value) else value


def is_redacted(value: object) -> bool:
    is_url = isinstance(value, str) and _URL_OPTION.match(value)
    return bool(is_url and re.search(rf"://{REDACTED}@|\?{REDACTED}\b", str(value)))
