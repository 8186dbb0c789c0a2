"""Tells a secret from a setting, by its name or its form. In doubt it is a secret."""

import re

_SECRET_WORD = re.compile(
    r"token|secret|passw|passphrase|credential|cookie|bearer|api.?key|authorization"
    r"|(?<![a-z])(key|pass|pwd|pat|pin|auth|dsn)(?![a-z])",
    re.IGNORECASE,
)
_ONLY_ABOUT_SECRETS = re.compile(
    r"max[\w-]*tokens$|tokenizers?|^--(no|skip|disable)-[\w-]+$|(issue|space|sort|primary|partition)[_-]?key"
    r"|(jira|sonar)[_-]?project[_-]?key|(auth|authorization|token)[_-]?(url|uri|endpoint)$"
    r"|(auth|authorization|token|key|cookie|credentials?)[_-]?"
    r"(mode|type|method|scheme|provider|scopes?|file|path|dir|sock|name|domain|limit|budget|ttl|timeout)$",
    re.IGNORECASE,
)
_SECRET_FORM = re.compile(
    r"://[^/@\s]*@"  # A URL with a user in it.
    r"|://.*[?&;][^=&]*(key|token|secret|passw|sig|auth)[^=&]*="
    r"|\b(bearer|basic) \S|password=|-----BEGIN"
    r"|(?<![a-z0-9])(?=[a-z]*[0-9])(?=[0-9]*[a-z])[a-z0-9]{20,}",  # A long run of letters and digits.
    re.IGNORECASE,
)
_PUBLIC_FORM = re.compile(r"ssh://git@|@(sha256:[0-9a-f]{64}|[0-9a-f]{40})\b")
"""Git's own user, and the digest that pins an image or a commit."""
_SETTING = re.compile(
    r"(.*[_.-])?(accept|language|locale|timezone|encoding|format|type|user.?agent|origin|referer|version"
    r"|toolsets?|tools|features|groups|categories|scopes?|read.?only|lockdown|insiders|(ssl)?mode|level"
    r"|region|env|environment|profile|source|host|domain|url|port|name|database|schema|branch|model"
    r"|(tenant|org|organi[sz]ation|team|project|workspace|repo|repository|account)([_-]?(id|ref|slug))?"
    r"|limit|size|count|results|rows|timeout)",
    re.IGNORECASE,
)


def names_a_secret(name: str) -> bool:
    """`AUTH_TOKEN` does. `AUTH_MODE` and `MAX_TOKENS` do not."""
    return bool(_SECRET_WORD.search(_ONLY_ABOUT_SECRETS.sub(" ", name)))


def is_a_setting(name: str, text: str) -> bool:
    """For a header or a URL's parameter. A key may travel under any name, so only known ones pass."""
    is_known = _SETTING.fullmatch(name) or re.fullmatch(r"[\d.]{1,7}", text)
    return bool(is_known) and not names_a_secret(name) and not looks_secret(text)


def looks_secret(text: str) -> bool:
    return bool(_SECRET_FORM.search(_PUBLIC_FORM.sub(" ", text)))
