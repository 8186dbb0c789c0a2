"""Templates, and the filters that they word things with. Whatever is put into one stays text."""

import json
import re
from typing import Any
from uuid import uuid4

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from broker.admin.consent import size_in_words, time_in_words, traits_in_words
from broker.admin.views import Outcome
from broker.domain.times import from_text
from broker.web.fields import fields_of

# Characters that hide or reorder text could make a call look like another to its approver.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff"
    r"\ud800-\udfff\U000e0000-\U000e007f]"
)
_TONES = {
    "good": ("allow", "succeeded", "live", "approved", "answered", "handled", "verified", "permit"),
    "bad": ("deny", "denied", "failed", "revoked", "urgent", "withheld", "refused", "reason_withheld"),
    "warn": ("pending", "pending_approval", "unknown", "cancelling", "approval", "high"),
    "info": ("running", "question", "task"),
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words}
_OUTCOMES = {
    "running": "It is running",
    "cancelling": "It is being stopped",
    "succeeded": "It succeeded",
    "failed": "It failed",
    "cancelled": "It was cancelled",
    "unknown": "Its outcome is unknown",
    "denied": "It did not run",
}
_MOST_COLUMNS = 8
_MOST_VALUES = 1000


def _visible(text: str) -> str:
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def _printed(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _visible(value)
    return "" if value is None else value


def _prose(text: str) -> Markup:
    """A message of ours, with its backticks as code."""
    parts = [_visible(part) for part in text.split("`")]
    if len(parts) % 2 == 0:
        parts = [_visible(text)]
    return Markup("").join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in enumerate(parts))


def _sentence(text: str) -> Markup:
    return _prose(text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else "."))


def _outcome(outcome: Outcome) -> Markup:
    if outcome.waits:
        needed = "another approval" if outcome.status == "pending_approval" else "a person's input"
        return _sentence(f"it waits for {needed}")
    says_more = outcome.error_code not in (None, "cancelled", "denied", "outcome_unknown")
    return _sentence(_OUTCOMES[str(outcome.status)] + (f": `{outcome.error_code}`" if says_more else ""))


def _moment(instant: str) -> Markup:
    return Markup('<time datetime="{}">{} {}</time>').format(instant, instant[:10], instant[11:19])


def _until(instant: str, now: str) -> str:
    return time_in_words((from_text(instant) - from_text(now)) / 1000)


def _columns(rows: list[Any]) -> list[str]:
    """The columns of a list of records that reads well as a table, or else none."""
    if not all(isinstance(row, dict) for row in rows):
        return []
    names = list(dict.fromkeys(name for row in rows for name in row))
    return names if len(names) <= _MOST_COLUMNS and all(name.strip() for name in names) else []


def _sprawls(value: object) -> bool:
    """Whether laying a value out would take long. An agent may send a great many small ones."""
    found = [value]
    for member in found:
        found += member.values() if isinstance(member, dict) else member if isinstance(member, list) else ()
        if len(found) > _MOST_VALUES:
            return True
    return False


def make_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("broker.web"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printed,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"new_id": uuid4, "zip": zip}
    environment.filters |= {
        "columns": _columns,
        "duration": time_in_words,
        "fields": fields_of,
        "figure": "{:,}".format,
        "lines": lambda text: text.count("\n") + (not text.endswith("\n")),
        "json": lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent),
        "moment": _moment,
        "outcome": _outcome,
        "percent": lambda share: "none" if share is None else f"{share:.1%}",
        "prose": _prose,
        "sentence": _sentence,
        "size": size_in_words,
        "sprawls": _sprawls,
        "tone": lambda word: _TONE_OF.get(word, "plain"),
        "traits": traits_in_words,
        "until": _until,
        "who": lambda actor: actor.removeprefix("person:"),
    }
    return environment
