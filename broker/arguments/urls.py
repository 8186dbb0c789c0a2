"""Reads URLs as browsers do. The tool is sent that reading, on which other parsers agree."""

import re
from ipaddress import IPv6Address
from urllib.parse import unquote

from ada_url import URL, HostType

from broker.arguments.contents import Text, Unreadable
from broker.domain.facts import DEFAULT_PORTS, Url

MAX_CHARACTERS = 32_768
"""Of all a call's URLs."""
MAX_HOST_CHARACTERS = 254

_AUTHORITY = re.compile(r"[^:]*:[/\\\t\r\n]*([^/?#]*)")
_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
"""Browsers also take `,`, `;`, `{` and quotes in a host, where other parsers end or expand it."""
_NEEDLESS_ESCAPE = re.compile(r"%(2[de]|3[0-9]|[46][1-9a-f]|[57][0-9a]|5f|7e)", re.IGNORECASE)
"""Of a letter, a digit or `-._~`. Every server reads `/%61dmin` as `/admin`."""
_HIDDEN_PARENT = re.compile(r"[/\\]\.\.([/\\;]|$)")
"""Some servers go up a folder at `/..%2f` or `/..;/`, and others do not."""


def read_urls(texts: list[Text]) -> list[Url]:
    if sum(len(text.value) for text in texts) > MAX_CHARACTERS:
        raise Unreadable
    try:
        parsed = [_parse(text.value) for text in texts]
    except ValueError:
        raise Unreadable from None
    for text, (_, href) in zip(texts, parsed, strict=True):
        text.rewrite(href)
    return [url for url, _ in parsed]


def _parse(text: str) -> tuple[Url, str]:
    # The time to encode an international name grows as the square of its length.
    if not (authority := _AUTHORITY.match(text)) or len(authority[1]) > 4096:
        raise Unreadable
    url = URL(text)
    # Under a scheme that browsers do not know, `0x7f.1` and `EXAMPLE.com` would stay as they are.
    web = URL(f"http://{url.hostname}")
    url.hostname = web.hostname
    host = web.hostname.removesuffix(".")
    if len(host) > MAX_HOST_CHARACTERS or not (web.host_type == HostType.IPV6 or _NAME.fullmatch(host)):
        raise Unreadable
    path = _NEEDLESS_ESCAPE.sub(lambda escape: unquote(escape[0]), url.pathname)
    if _NEEDLESS_ESCAPE.search(path) or _HIDDEN_PARENT.search(unquote(path)):
        raise Unreadable
    if path != url.pathname:
        url.pathname = path
    scheme = url.protocol.removesuffix(":")
    port = int(url.port) if url.port else DEFAULT_PORTS.get(scheme, 0)
    return Url(scheme, host, port, url.pathname, _address(web)), url.href


def _address(url: URL) -> str | None:
    if url.host_type == HostType.IPV6:
        written = url.hostname[1:-1]
        return str(IPv6Address(written).ipv4_mapped or written)
    return url.hostname if url.host_type == HostType.IPV4 else None
