"""Reads the addresses of a `To:` header, in the plain forms that every mail library reads alike.

Comments, groups, routes, quoted local parts, encoded words and the `%` and `!` of relays are all valid mail,
and each has led two parsers to different recipients.
"""

import re
from email.utils import getaddresses
from encodings import idna
from unicodedata import normalize

from broker.arguments.contents import Text, Unreadable
from broker.domain.facts import Email

MAX_CHARACTERS = 16_384
MAX_ADDRESSES = 100
MAX_INTERNATIONAL_CHARACTERS = 1000
"""Of the addresses that are not ASCII, which are slow to encode. All three are for a whole call."""
MAX_ADDRESS_CHARACTERS = 254

_ADDRESS = r'[^ "<>,@]++@[^ "<>,@]++'
_NAME = r'(?!\.)(?:[^"<>,@\\()\[\]:;]|"[^"<>@\\]*+")*+'
_MAILBOX = re.compile(rf" *+(?:({_ADDRESS})|{_NAME}(?<!\.)<({_ADDRESS})>) *+(?:, *+|\Z)")
_LOCAL_PART = re.compile(r"(?![-/])[\w+'=&#~$*/-]+(\.[\w+'=&#~$*/-]+)*", re.ASCII)
_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")


def read_emails(texts: list[Text]) -> list[Email]:
    if sum(len(text.value) for text in texts) > MAX_CHARACTERS:
        raise Unreadable
    if sum(text.value.count("@") for text in texts) > MAX_ADDRESSES:
        raise Unreadable
    addresses = [address for text in texts for address in _addresses(text.value.strip(" "))]
    if sum(len(address) for address in addresses if not address.isascii()) > MAX_INTERNATIONAL_CHARACTERS:
        raise Unreadable
    return list(map(_email, addresses))


def _addresses(header: str) -> list[str]:
    # A full-width at sign in a name becomes a real one where a mailer normalizes the header.
    if not header.isprintable() or "=?" in header or normalize("NFKC", header).count("@") > header.count("@"):
        raise Unreadable
    found, position = [], 0
    while position < len(header):
        if not (mailbox := _MAILBOX.match(header, position)):
            raise Unreadable
        found.append(mailbox[1] or mailbox[2])
        position = mailbox.end()
    if found and found != [address for _, address in getaddresses([header.removesuffix(",")])]:
        raise Unreadable
    return found


def _email(address: str) -> Email:
    local_part, _, written = address.partition("@")
    if len(address) > MAX_ADDRESS_CHARACTERS or not _LOCAL_PART.fullmatch(local_part):
        raise Unreadable
    domain = ".".join(map(_ascii_label, written.lower().split(".")))
    return Email(f"{local_part.lower()}@{domain}", domain)


def _ascii_label(label: str) -> str:
    """Only a label that encoding leaves whole: the two editions of IDNA send `ß` to different domains."""
    try:
        encoded = idna.ToASCII(label).decode()
    except UnicodeError:
        raise Unreadable from None
    if not _LABEL.fullmatch(encoded) or not (label.isascii() or idna.nameprep(label) == label):
        raise Unreadable
    return encoded
