"""The forms of the built-in kinds of sensitive text, as RE2 patterns over the bytes of UTF-8.

RE2 has no look-around, so a pattern takes in what stands beside a hit, and captures the hit itself.
No hit holds the byte FF, which parts one text from the next.
"""

import re

_ESCAPE = r"\\[nrtbf]|\\u[0-9A-Fa-f]{4}|%[0-9A-Fa-f]{2}|\[[0-9;]*m"
"""What ends in a letter or digit, and yet parts words: in JSON within text, a URL or a terminal's colours."""

_KEY_LABEL = r"[A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?"
_KEY_BODY = r"(?:-{0,3}[^-\xff])*"
_PRIVATE_KEYS = (
    # A header alone, as in a parser's source, is no key. One that was cut short runs to the end of its text.
    rf"-----? ?BEGIN {_KEY_LABEL} ?-----?{_KEY_BODY}[A-Za-z0-9+/]{{40}}{_KEY_BODY}"
    rf"(?:-+ ?END {_KEY_LABEL} ?-+)?",
    r"PuTTY-User-Key-File-\d: [^\xff]*?Private-MAC: [0-9a-f]+",
)
_TOKENS = (
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z2-7]{16}\b",  # AWS: an access key's id, and its secret where it is named.
    r"""(?i:(?:aws_?)?secret_?access_?key)[\\"' ]*[=:][\\"' ]*[A-Za-z0-9+/]{40,}""",
    r"AccountKey=[A-Za-z0-9+/]{86}==",  # Azure
    r"AIza[\w-]{35,}|GOCSPX-[\w-]{28,}|ya29\.[\w.-]{40,}",  # Google
    r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{50,}",  # GitHub
    r"gl(?:pat|dt|rt|ptt|cbt)-[\w.-]{20,}",  # GitLab
    r"xox[abeprs]-\d[A-Za-z0-9-]{15,}|xapp-\d-[A-Za-z0-9-]{20,}",  # Slack
    r"hooks\.slack\.com/services/T[A-Z0-9]+/B[A-Z0-9]+/[A-Za-z0-9]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{24,}=*",  # Stripe, Standard Webhooks
    r"sk-(?:ant|proj|svcacct|admin|or)-[\w-]{32,}|sk-[A-Za-z0-9]{32,}",  # Anthropic, OpenAI and their like
    r"hf_[A-Za-z0-9]{34,}|npm_[A-Za-z0-9]{36,}|pypi-AgE[\w-]{50,}|dckr_pat_[\w-]{27,}",
    r"SG\.[\w-]{22}\.[\w-]{43,}|shp(?:at|ca|pa|ss)_[0-9a-f]{32,}|do[opr]_v1_[0-9a-f]{64}",
    r"hv[sb]\.[\w-]{24,}|dapi[0-9a-f]{32}|lin_api_[A-Za-z0-9]{40,}|ATATT3[\w=-]{50,}",
    r"AGE-SECRET-KEY-1[A-Z0-9]{58}",
    r"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{16,}",  # A signed JWT
    r"brk_[\w-]{43,}",  # Our own
)
SECRET = rf"({'|'.join(_PRIVATE_KEYS)})|(?:^|[^A-Za-z0-9]|{_ESCAPE})({'|'.join(_TOKENS)})"

_SPACE = r"(?:[ \t]|\xc2\xa0|\xe2\x80[\x80-\x8b\xaf]|\xe3\x80\x80)"
_GAP = rf"(?:{_SPACE}|-|\xe2\x80[\x90-\x95]|\xe2\x88\x92)"
_BEFORE = rf"^|(?:^|\D)\.|{_ESCAPE}"
_AFTER = r"$|\.(?:$|\D)"
"""The digits on one side of a decimal point are no card."""
_IN_ANY_GROUPS = (
    rf"(?:{_BEFORE}|[^0-9A-Za-z. \t-]|(?:^|[^0-9 \t]|{_ESCAPE}){_SPACE}+)([2-6](?:{_GAP}*\d){{12,18}})"
    rf"(?:{_AFTER}|[^0-9A-Za-z. \t-]|{_SPACE}+(?:$|[^0-9 \t]))"
)
"""With no other number beside it, since some stretch of any long row of numbers passes Luhn's check."""
_AS_PRINTED = (
    rf"(?:{_BEFORE}|[^0-9A-Za-z.])((?:2[2-7]|[3-6]\d)\d\d"
    rf"(?:\d{{9,15}}|(?:{_GAP}+\d{{4}}){{3}}|{_GAP}+\d{{6}}{_GAP}+\d{{4,5}}))(?:{_AFTER}|[^0-9A-Za-z.])"
)
CARD = f"{_IN_ANY_GROUPS}|{_AS_PRINTED}"
"""What may be a card. `card_length` decides."""

_ISSUED = re.compile(
    rb"4\d{12}(\d{3}){0,2}"  # Visa
    rb"|(5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}"  # Mastercard, Mir
    rb"|3[47]\d{13}"  # American Express
    rb"|3(0[0-5]|[689]\d)\d{11}(\d\d)?"  # Diners Club
    rb"|(352[89]|35[3-8]\d|6011|64[4-9]\d|65\d\d)\d{12}|62\d{14,17}"  # JCB, Discover, UnionPay
    rb"|(5018|5020|5038|5893|6304|6759|676[1-3])\d{12}"  # Maestro
)
_GROUP = re.compile(rb"\d+")
_PLAIN = bytes.maketrans(b"0123456789", bytes(range(10)))
_DOUBLED = bytes.maketrans(b"0123456789", bytes([0, 2, 4, 6, 8, 1, 3, 5, 7, 9]))


def card_length(candidate: bytes) -> int:
    """How much of a match of `CARD` is a card's number, or 0. An expiry date or a code may follow it."""
    digits, length = b"", 0
    for count, group in enumerate(_GROUP.finditer(candidate), 1):
        digits += group[0]
        may_end = count <= 4 or group.end() == len(candidate)
        if may_end and _ISSUED.fullmatch(digits) and _passes_luhn(digits):
            length = group.end()
    return length


def _passes_luhn(digits: bytes) -> bool:
    return (sum(digits[::-2].translate(_PLAIN)) + sum(digits[-2::-2].translate(_DOUBLED))) % 10 == 0
