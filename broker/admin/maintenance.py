"""Makes a workspace on first use, checks it at each start, and changes it while its host is stopped."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

import msgspec
from cryptography import x509

from broker.admin import identity
from broker.audit import archive
from broker.config import Config, load_config
from broker.config.state import Membership, read_state, state_of
from broker.connection import read_token
from broker.domain.actors import OWNER
from broker.domain.errors import SetupError
from broker.domain.receipts import Detail
from broker.domain.tokens import new_token
from broker.gate.clock import Clock
from broker.gate.recorder import Recorder
from broker.lock import locked
from broker.state.high_water import HighWater, check_not_rewound
from broker.state.location import Server, driver
from broker.state.store import Store, create_state
from broker.workspace import Workspace, write_private


def make_files_if_new(workspace: Workspace) -> None:
    """All that needs no server."""
    workspace.root.chmod(0o700)
    if not workspace.has_state:
        _make_files(workspace)
        if load_config(workspace).state:
            Membership.new(workspace.root).write(workspace)


def make_if_new(workspace: Workspace) -> bool:
    """The state comes last. Until it exists the workspace is unfinished, and this can run again."""
    make_files_if_new(workspace)
    if isinstance(state := state_of(workspace), Server):
        # A host that has receipts has lost its state, which opening it then reports.
        if driver(state).exists(state) or HighWater(workspace.high_water).read():
            return False
        _make_files(workspace)
    elif state.exists():
        return False
    create_state(state)
    return True


def require_moved(workspace: Workspace, config: Config) -> None:
    if config.state and workspace.state.exists():
        raise SetupError(
            "state_not_moved",
            "broker.toml has `[state]`, but the state is in state.sqlite",
            "move it with `broker state to-postgres`, or remove that table",
        )


def _make_files(workspace: Workspace) -> None:
    archive.create(workspace)
    check_not_rewound(0, HighWater(workspace.high_water).read())
    workspace.policies.mkdir(mode=0o700, exist_ok=True)
    if not workspace.certificate.exists():
        identity.create(workspace)


def checked_certificate(workspace: Workspace, store: Store) -> x509.Certificate:
    """The first start pins it, before any receipt. After that, a lost pin would let any certificate pass."""
    pinned = store.settings.get(identity.PIN)
    if pinned is None and store.journal.tree()[0]:
        raise SetupError(
            "tls_identity",
            f"state.sqlite has lost the setting `{identity.PIN}`, so the TLS certificate cannot be checked",
            "put the latest state.sqlite back, or make a new identity with `broker certificate renew`",
        )
    return identity.check(workspace, pinned)


def check_identity(workspace: Workspace, store: Store) -> None:
    certificate = checked_certificate(workspace, store)
    if store.settings.get(identity.PIN) is None:
        store.settings.set(identity.PIN, identity.fingerprint(certificate))


def check_owner(workspace: Workspace, store: Store) -> None:
    path, hint = workspace.owner_credential, "remove it, and the host will issue a new one when it starts"
    try:
        token = read_token(path)
    except SetupError as error:
        raise SetupError(error.code, error.message, hint) from None
    if store.credentials.holder(token) != OWNER:
        raise SetupError("owner_credential", f"{path} does not hold this workspace's owner credential", hint)


def ensure_owner(workspace: Workspace, store: Store, recorder: Recorder) -> None:
    """Deleting owner.json is how the owner changes their token: whoever can do that owns the workspace."""
    path = workspace.owner_credential
    if path.exists() and store.credentials.fingerprint(OWNER):
        check_owner(workspace, store)
        return
    token = new_token()
    store.credentials.withdraw(OWNER)
    write_private(path, msgspec.json.format(msgspec.json.encode({"token": token, "role": "owner"})) + b"\n")
    with store.database:
        store.credentials.issue(OWNER, token)
        recorder.append("system", detail=Detail(event="owner_credential_issued"))


@contextmanager
def stopped_state(workspace: Workspace) -> Iterator[Store]:
    """The state of a workspace whose host is stopped. It is made if no host has run yet."""
    with locked(workspace):
        is_new = make_if_new(workspace)
        with closing(Store(state_of(workspace))) as store:
            with store.opening():
                if is_new:
                    check_identity(workspace, store)
                archive.Archiver(workspace).prepare()
            yield store


@asynccontextmanager
async def maintenance(workspace: Workspace, event: str) -> AsyncIterator[tuple[Store, Detail]]:
    """One change to a workspace whose host is stopped, with its receipt."""
    with stopped_state(workspace.require()) as store:
        recorder, detail = Recorder(store, Clock()), Detail(event=event, by=str(OWNER))
        with store.database:
            yield store, detail
            recorder.append("system", detail=detail)
        await store.database.durable()


def result_salt(workspace: Workspace, client_id: str, operation_id: str) -> str:
    with read_state(workspace) as store:
        return store.result_salt(client_id, operation_id)


def current_certificate(workspace: Workspace) -> x509.Certificate:
    with read_state(workspace) as store:
        return checked_certificate(workspace, store)


async def renew_certificate(workspace: Workspace) -> None:
    async with maintenance(workspace, "certificate_renewed") as (store, detail):
        pin = identity.fingerprint(identity.create(workspace))
        store.settings.set(identity.PIN, pin)
        detail.arguments = {identity.PIN: pin}
