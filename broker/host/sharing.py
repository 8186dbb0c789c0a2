"""What a host puts in the state so that another can go on from it, and what it takes from there.

Rules, roles and pins follow the state. broker.toml names programs to run, and keys sign the record, so those
never come from the database: they are only compared.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import json

from broker.domain.errors import SetupError, quoted
from broker.domain.times import from_text
from broker.review import folders
from broker.state.store import Store
from broker.upstream.accounts import token_key
from broker.workspace import Workspace, make_folder, write_private

log = logging.getLogger(__name__)

OTHER_SETTINGS = "other_settings"
OWN_TABLES = ("host", "state", "workbench", "simulation", "telemetry")
"""Of broker.toml, in which hosts may differ."""
_SILENT_MS = 15_000
_SETTINGS, _FILES = "shared_settings", "shared_files"
_FILE = re.compile(r"upstreams/[^./][^/]*\.json|roles/[^./][^/]*\.(?i:cedar)")


def _digests(workspace: Workspace, store: Store, settings: Mapping[str, Any]) -> dict[str, str]:
    shared = {name: value for name, value in settings.items() if name.partition(".")[0] not in OWN_TABLES}
    shared[workspace.token_key.name] = token_key(workspace.token_key).hex()
    return {name: store.keyed_digest(value) for name, value in shared.items()}


def _stored(store: Store, name: str) -> dict[str, str]:
    return json.decode(store.settings.get(name) or "{}", type=dict[str, str])


def _files(workspace: Workspace) -> dict[str, str]:
    paths = [*workspace.upstreams.glob("*"), *workspace.roles.glob("*")]
    named = {str(path.relative_to(workspace.root)): path for path in paths if path.is_file()}
    # Latin-1 keeps any bytes as they are.
    return {
        name: path.read_bytes().decode("latin-1") for name, path in named.items() if _FILE.fullmatch(name)
    }


def publish(
    workspace: Workspace, store: Store, settings: Mapping[str, Any], taken_up: tuple[str, ...]
) -> None:
    """As `upstreams.NAME.` or `roles.` is taken up, so are its files."""
    store.settings.set(_SETTINGS, json.encode(_digests(workspace, store, settings)).decode())

    def is_taken_up(name: str) -> bool:
        return name.replace("/", ".").startswith(taken_up)

    files = {name: text for name, text in _stored(store, _FILES).items() if not is_taken_up(name)}
    files |= {name: text for name, text in _files(workspace).items() if is_taken_up(name)}
    store.settings.set(_FILES, json.encode(files).decode())


def withdraw(store: Store) -> None:
    """In SQLite nothing is published, so what an earlier time on a server left there is out of date."""
    for name in (_SETTINGS, _FILES):
        store.settings.set(name, "")


def require_same(workspace: Workspace, store: Store, settings: Mapping[str, Any], *, only_keys: bool) -> None:
    if not (in_force := _stored(store, _SETTINGS)):
        return
    names = folders.changed(in_force, _digests(workspace, store, settings))
    if (key := workspace.token_key.name) in names:
        raise SetupError("other_keys", f"this host's {key} is not the workspace's", "copy the active host's")
    if names and not only_keys:
        raise SetupError(
            OTHER_SETTINGS,
            f"this broker.toml differs from the settings in force: {', '.join(map(quoted, names[:10]))}",
            "copy those from the active host, or start this one with --new-settings to put its own in force",
        )


def adopt_files(workspace: Workspace, store: Store) -> None:
    """Before a host that takes over reads its folders. What that replaces is kept in replaced/."""
    if (rules := store.rule_sets.get("in_force")) is None or not store.settings.get(_FILES):
        return
    try:
        wanted = _stored(store, _FILES)
        if unsafe := [name for name in wanted if not _FILE.fullmatch(name)]:
            raise ValueError(f"{quoted(unsafe[0])} is not the name of pins or roles")
        folders.checked(rules)
    except ValueError as error:
        raise SetupError("damaged_state", f"the files in force cannot be written: {error}") from None
    try:
        present = folders.read_folder(workspace.policies)
    except SetupError:
        present = {str(p.relative_to(workspace.policies)): "" for p in workspace.policies.rglob("*.*")}
    if names := folders.changed(present, rules):
        for name in names:
            _set_aside(workspace, workspace.policies / name)
        folders.write_folder(workspace.policies, rules)
    for name in folders.changed(_files(workspace), wanted):
        _set_aside(workspace, path := workspace.root / name)
        if name in wanted:
            make_folder(path.parent)
            write_private(path, wanted[name].encode("latin-1"))
        else:
            path.unlink()


def _set_aside(workspace: Workspace, path: Path) -> None:
    if path.is_file():
        name = path.relative_to(workspace.root)
        make_folder((kept := workspace.root / "replaced" / name).parent)
        write_private(kept, path.read_bytes())
        log.warning("%s is not what is in force, and was set aside as replaced/%s", name, name)


def describe_hosts(store: Store, now_ms: int) -> list[dict[str, Any]]:
    assert store.hosts is not None
    size, is_held, described = store.journal.tree()[0], store.is_held(), []
    for host in store.hosts.all():
        role, problem = "standby", host.problem
        if host.active and is_held:
            role = "active"
        elif not host.seen_at or now_ms - from_text(host.seen_at) > _SILENT_MS:
            role = "absent"
            problem = f"{host.name} is not running, and the outbox keeps its receipts: start it, or drop it"
        elif problem:
            problem = f"{host.name}: {problem}"
        described.append(
            {"name": host.name, "role": role, "behind": size - host.archived, "problem": problem}
        )
    return described
