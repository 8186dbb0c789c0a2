"""The files that a resource's URI names."""

import re
from urllib.parse import unquote

from broker.domain.errors import invalid, quoted

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[^\x00-\x1f\x7f]*")
_FILE = re.compile(r"file:(?://(?P<host>[^/?#]*))?(?P<path>/[^?#]*)?", re.IGNORECASE)


def file_paths(uri: str) -> list[str]:
    """Each path that a server may take `uri` for, not yet resolved. There is none unless it is a `file:`."""
    if not _URI.fullmatch(uri):
        raise invalid(f"{quoted(uri)} is not a URI", "begin it with its scheme, such as `file:///`")
    if uri[:5].lower() != "file:":
        return []
    if not (parts := _FILE.fullmatch(uri)) or not any(parts.groups()):
        raise invalid(f"{quoted(uri)} is not `file:///PATH`", "write `?` as %3F, and `#` as %23")
    host, path = (unquote(part or "", errors="surrogateescape") for part in parts.groups())
    if re.search(r"%[0-9A-Fa-f]{2}|[\ud800-\udfff]", host + path):
        raise invalid(f"{quoted(uri)} is encoded twice, or is not UTF-8, so it cannot be decided")
    if host.lower() in ("", "localhost"):
        return [path or "/"]
    if ".." in (host + path).split("/"):
        raise invalid(f"{quoted(uri)} has both a host and `..`, so it cannot be decided")
    # Some servers skip the host, and others take it for the first folder.
    return [*filter(None, [path]), host + path]
