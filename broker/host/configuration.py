"""The configuration in force, as the record holds it: each setting by its dotted name, and no secret.

Text that may be a secret is replaced by a keyed digest, so that a change shows and the text does not.
"""

import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from itertools import pairwise
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from msgspec import json
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from broker.config import Config
from broker.config.secrets import Secret, read_secret
from broker.config.upstreams import Upstream
from broker.domain.actors import Actor
from broker.domain.digests import digest
from broker.domain.errors import quoted
from broker.domain.receipts import Detail
from broker.gate.recorder import Recorder
from broker.gate.users import FrontEnds
from broker.host import sharing
from broker.state.store import Store
from broker.upstream.secrecy import is_a_setting, looks_secret, names_a_secret
from broker.workspace import Workspace

RECORDED = "configuration_recorded"

_URL = re.compile(r"([a-z][\w+.-]*://)([^/?#\\\s]*@)?([\w.:\[\]-]+)([/?#][^@]*)?", re.IGNORECASE)
_PLAIN_URL_PATH = re.compile(r"(/([a-z]{0,8}|v[\d.]{1,4}))*")
_PATH = re.compile(r"(~|\.{0,2})/[\w./@+-]*|\.|[\w./-]+\.(py|[cm]?js|jar|sh|json|toml|ya?ml|db)")
_OPTION = re.compile(r"-[A-Za-z]|--[a-z][a-z-]*|run|dlx|serve|stdio|mcp")
_NAMED = re.compile(r"([A-Za-z_-][\w-]*)(=(?=[^=])|: )(.*)", re.DOTALL)
_BEFORE_A_PROGRAM = re.compile(r"(.*/)?(npx|bunx|uvx|node|python[\d.]*)|run|dlx|-[imy]|--(yes|from|rm)|^")
_PROGRAM = re.compile(r"[\w@./:=+-]+")
_REPLACED = re.compile(r"<(hidden|env|file) ")


class Configuration:
    def __init__(
        self, workspace: Workspace, store: Store, recorder: Recorder, front_end_keys: Mapping[str, Any]
    ) -> None:
        self._workspace, self._store, self._recorder = workspace, store, recorder
        self._settings = _Flattener(store, front_end_keys).settings
        self._in_force: dict[str, Any] = {}

    def record(self, config: Config, by: Actor, *taken_up: str) -> None:
        """Of `config`, the settings whose names start with one of `taken_up` are now in force."""
        store = self._store
        settings = {name: value for name, value in self._in_force.items() if not name.startswith(taken_up)}
        settings |= {name: value for name, value in self._settings(config) if name.startswith(taken_up)}
        settings = dict(sorted(settings.items()))
        if store.settings.get(RECORDED) != digest(settings):
            store.settings.set(RECORDED, digest(settings))
            detail = Detail(event="configured", by=str(by), configuration=settings)
            self._recorder.append("system", detail=detail)
        if store.hosts:
            sharing.publish(self._workspace, store, settings, taken_up)
        store.database.after_commit(lambda: setattr(self, "_in_force", settings))


def front_ends_of(workspace: Workspace, config: Config) -> FrontEnds:
    keys: dict[str, tuple[str, str]] = {
        name: (end.algorithm, read_secret(end.key, workspace, f"the front end {quoted(name)}"))
        for name, end in config.front_ends.items()
    }
    return FrontEnds(keys, config.bounds.user_context_s)


def require_settings_in_force(workspace: Workspace, store: Store, config: Config, new_settings: bool) -> None:
    """Of a host that would take over. One that was the last to be active may have been edited since."""
    assert store.hosts is not None
    if store.hosts.last_active() != store.hosts.server.host:
        settings = dict(_Flattener(store, front_ends_of(workspace, config).keys).settings(config))
        sharing.require_same(workspace, store, settings, only_keys=new_settings)


class _Flattener:
    def __init__(self, store: Store, front_end_keys: Mapping[str, Any]) -> None:
        self._store, self._keys = store, front_end_keys

    def settings(self, config: Config) -> Iterator[tuple[str, Any]]:
        yield from self._flat(config, ())
        for name, key in self._keys.items():
            # Anyone could test guesses at a shared secret against its plain digest.
            fingerprint = (
                self._hidden(key.hex())
                if isinstance(key, bytes)
                else sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()
            )
            yield _dotted(("front_ends", name, "key_fingerprint")), fingerprint

    def _flat(self, value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(value, BaseModel) and not isinstance(value, Secret):
            members = dict(value) | (self._origin(value) if isinstance(value, Upstream) else {})
            for name, field in type(value).model_fields.items():
                if members[name] or members[name] != field.default:
                    yield from self._flat(members[name], (*path, field.alias or name))
            return
        if isinstance(value, list | tuple) and any(isinstance(item, BaseModel) for item in value):
            value = dict(enumerate(value))
        elif isinstance(value, Secret):
            value = self._named(value)
        elif not isinstance(value, dict):
            value = to_jsonable_python(value)
            if isinstance(value, str) and _URL.match(value) and not _REPLACED.search(value):
                value = self._address(value)
        if isinstance(value, dict) and value:
            for key, member in value.items():
                yield from self._flat(member, (*path, str(key)))
        else:
            yield _dotted(path), value

    def _origin(self, upstream: Upstream) -> dict[str, Any]:
        """Here an owner may have written a secret out, so only text of a known form is shown."""
        words = pairwise(["", *(upstream.command or ())])
        return {
            "command": [self._argument(str(before), word) for before, word in words] or None,
            "env": {name: self._value(name, value) for name, value in upstream.env.items()},
            "headers": {name: self._value(name, value) for name, value in upstream.headers.items()},
            "url": upstream.url and self._value("", upstream.url),
        }

    def _argument(self, before: str, word: str | Secret) -> str:
        if isinstance(word, Secret):
            return self._named(word)
        option = before if re.fullmatch(r"-[\w-]+", before) else ""
        if names_a_secret(option) and not word.startswith("--"):
            return self._hidden(word)
        is_program = _BEFORE_A_PROGRAM.fullmatch(before) and _PROGRAM.fullmatch(word) and "://" not in word
        if (named := _NAMED.fullmatch(word)) and not looks_secret(named[1]):
            return named[1] + named[2] + self._value(named[1], named[3])
        if _OPTION.fullmatch(word) or (is_program and not looks_secret(word)):
            return word
        return self._value(option, word)

    def _value(self, name: str, text: str | Secret) -> str:
        if isinstance(text, Secret):
            return self._named(text)
        if names_a_secret(name):
            return self._hidden(text)
        if "://" in text:
            return self._address(text)
        is_plain = is_a_setting(name, text) or (_PATH.fullmatch(text) and not looks_secret(text))
        return text if is_plain else self._hidden(text)

    def _address(self, url: str) -> str:
        """A key may stand before the host, in the path or in the query."""
        if not (parts := _URL.fullmatch(url)):
            return self._hidden(url)
        scheme, user, host, rest = parts.groups("")
        rest = rest if _PLAIN_URL_PATH.fullmatch(rest) else rest[0] + self._hidden(rest)
        return f"{scheme}{user and self._hidden(user) + '@'}{host}{rest}"

    def _named(self, secret: Secret) -> str:
        prefix = getattr(secret, "prefix", "")
        if not re.fullmatch(r"|[A-Za-z_-]+[ =]", prefix):
            prefix = self._value("", prefix)
        return f"{prefix}<env {secret.env}>" if secret.env else f"{prefix}<file {secret.file}>"

    def _hidden(self, text: str) -> str:
        return f"<hidden {self._store.keyed_digest(text)[:16]}>"


def _dotted(path: tuple[str, ...]) -> str:
    """As TOML writes a key."""
    return ".".join(step if re.fullmatch(r"[\w-]+", step) else json.encode(step).decode() for step in path)
