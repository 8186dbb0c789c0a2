"""The checks of `broker doctor`. They mend nothing, start no upstream, and work with or without a host."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2
from cryptography import x509

from broker.admin.clock import SLACK_MS
from broker.admin.maintenance import check_owner, checked_certificate, require_moved
from broker.audit.archive import ArchiveBusy, Archiver
from broker.audit.verify import last_verification
from broker.client import Owner, result_of
from broker.config import Config, load_config
from broker.config.secrets import Secret
from broker.config.state import read_state, state_of
from broker.connection import Endpoint
from broker.domain.errors import BrokerError, SetupError, advice
from broker.domain.tools import Catalog
from broker.gate.clock import Clock
from broker.host.catalog import load_catalog
from broker.host.configuration import require_settings_in_force
from broker.host.exposure import addresses, own_certificate, public_workbench
from broker.host.host import Host
from broker.host.sharing import describe_hosts
from broker.lock import is_locked
from broker.ops.diagnosis import Diagnosis, failed, ok, warning
from broker.ops.health import problems
from broker.ops.outside_checks import check_upstream, unreadable_secrets
from broker.ops.permissions import permission_faults
from broker.ops.telemetry import check_telemetry
from broker.policy.engine import load_policy
from broker.review.check import check as review_rules
from broker.review.proof.files import read_guarantees
from broker.review.proof.guarantees import prove
from broker.simulation.results import RUNS_JSONL
from broker.state.database import StateError
from broker.state.location import Server, driver
from broker.state.store import Store
from broker.workspace import Workspace, expand_home

Diagnoses = Iterator[Diagnosis]

_RENEW_WITHIN = timedelta(days=30)
_LOW_DISK_BYTES = 512 << 20
_ANSWER_WITHIN_S = 5
_ARCHIVE_WAIT_S = 2
_MOST_EVIDENCE = 50_000
_RESTORE = "keep the folder as evidence, and go on from a backup with `broker restore`"
_RENEW = "stop the host, then run `broker certificate renew`"
_STATE_FAULTS = (
    "damaged_state",
    "newer_format",
    "migration_failed",
    "older_format",
    "state_missing",
    "state_unreadable",
    "unknown_host",
    "database_down",
    "database_refused",
)
_HOST_FIXES = {
    "archive": "close any program that holds audit.duckdb, or make room; the host then catches up",
    "state": "make room on the disk; the host then goes on by itself",
    "webhooks": "mend the receiver, then send the owner's action `retry_webhooks`",
}


class _Blocked(Exception):
    """A check rests on one that has failed, and named the fix."""


def examine(workspace: Workspace) -> Iterator[tuple[str, Diagnosis]]:
    """Each check's name with each of its findings. All but `ok` and `skipped` have a fix."""
    try:
        workspace.require()
    except SetupError as error:
        yield "workspace", failed(error.message, str(error.hint))
    except OSError as error:
        yield "workspace", failed(str(error), "run broker as the user who owns the workspace")
    else:
        with ExitStack() as stack:
            yield from _Doctor(workspace, stack).examine()


class _Doctor:
    def __init__(self, workspace: Workspace, stack: ExitStack) -> None:
        self._workspace = workspace
        self._stack = stack
        self._failed: set[str] = set()
        self._health: dict[str, Any] = {}
        """A running host's own account."""

    def examine(self) -> Iterator[tuple[str, Diagnosis]]:
        checks: list[tuple[str, Callable[[], Diagnoses], str]] = [
            ("configuration", self._configuration, f"correct {self._workspace.config}"),
            ("permissions", self._permissions, "run broker as the user who owns the workspace"),
            ("state", self._state, _RESTORE),
            ("archive", self._archive, _RESTORE),
            ("evidence", self._evidence, _RESTORE),
            ("disk", self._disk, "check the disk"),
            ("clock", self._clock, _RESTORE),
            ("certificate", self._certificate, _RENEW),
            ("listening", self._listening, f"correct {self._workspace.config}"),
            ("credential", self._credential, "remove owner.json, and restart the host"),
            ("host", self._host, "read the host's log, and restart it"),
            ("policies", self._policies, "see `broker policy check`"),
            ("upstreams", self._upstreams, "see `broker upstream list`"),
            ("secrets", self._secrets, "put the secret where broker.toml says that it is"),
        ]
        for name, check, general_fix in checks:
            for diagnosis in _guarded(check, general_fix):
                if diagnosis.status == "failed":
                    self._failed.add(name)
                yield name, diagnosis

    def _after(self, *names: str) -> None:
        if missing := [name for name in names if name in self._failed]:
            raise _Blocked(" and ".join(f"`{name}`" for name in missing))

    @cached_property
    def _config(self) -> Config:
        self._after("configuration")
        return load_config(self._workspace)

    @cached_property
    def _store(self) -> Store:
        """Opened once, because opening a state of an older format copies it."""
        return self._stack.enter_context(read_state(self._workspace))

    @cached_property
    def _catalog(self) -> Catalog:
        return load_catalog(self._workspace)

    def _configuration(self) -> Diagnoses:
        check_telemetry(self._config.telemetry)
        try:
            tools = f", with {len(self._catalog.tools)} tools"
        except (SetupError, StateError) as error:
            # The catalog also reads the state, whose faults have a check of their own.
            if isinstance(error, SetupError) and error.code not in _STATE_FAULTS:
                raise
            tools = ""
        source = "broker.toml is valid" if self._workspace.config.exists() else "the defaults apply"
        yield ok(source + tools)

    def _permissions(self) -> Diagnoses:
        files: list[Path | None] = []
        with suppress(_Blocked):
            config = self._config
            files += [config.host.key, config.workbench.key, config.state.url.file if config.state else None]
            files += [secret.file for secret in _provider_secrets(config)]
            files += [secret.file for hook in config.webhooks for secret in hook.secrets]
            files += [end.key.file for end in config.front_ends.values() if end.algorithm == "HS256"]
            for upstream in config.upstreams.values():
                files += [secret.file for secret in upstream.secrets]
        secret_files = [self._workspace.root / expand_home(file) for file in files if file]
        yield from list(permission_faults(self._workspace, secret_files)) or [ok("only the owner has access")]

    def _state(self) -> Diagnoses:
        with suppress(_Blocked):
            require_moved(self._workspace, self._config)
        driver(state := state_of(self._workspace)).check_integrity(state, _RESTORE)
        self._store.check()
        name = state if isinstance(state, Server) else state.name
        yield ok(f"{name} is sound, and knows {self._store.journal.tree()[0]:,} receipts")
        if isinstance(state, Server):
            for host in describe_hosts(self._store, time.time_ns() // 10**6):
                if host["problem"] and host["name"] != state.host:
                    yield warning(host["problem"], "see `broker state hosts`")
            require_settings_in_force(self._workspace, self._store, self._config, new_settings=False)

    def _archive(self) -> Diagnoses:
        self._after("state")
        deadline = time.monotonic() + _ARCHIVE_WAIT_S
        while True:
            try:
                Archiver(self._workspace).check()
                break
            except ArchiveBusy as busy:
                if time.monotonic() > deadline:
                    yield warning(f"{busy.message}, so it was not checked", str(busy.hint))
                    return
                time.sleep(0.05)
        last = last_verification(self._workspace)
        if last and last.verdict == "failed":
            message = f"the verification of {last.time} failed: {last.message}"
            yield failed(message, "run `broker audit verify`, which names each fault")
        else:
            verified = f"last verified {last.time}" if last else "`broker audit verify` has not been run"
            yield ok(f"audit.duckdb agrees with its key and the state; {verified}")

    def _evidence(self) -> Diagnoses:
        self._after("state")
        folders = self._store.records.evidence_folders(_MOST_EVIDENCE)
        if lost := [name for name in folders if not (self._workspace.root / name / RUNS_JSONL).is_file()]:
            message = f"evidence is missing from {len(lost):,} of {len(folders):,} folders, such as {lost[0]}"
            yield failed(message, "copy those folders back from a backup")
        else:
            yield ok(f"no folder is missing, of the newest {len(folders):,}" if folders else "there is none")

    def _disk(self) -> Diagnoses:
        free = shutil.disk_usage(self._workspace.root).free
        if free < _LOW_DISK_BYTES:
            yield warning(f"only {free >> 20} MiB are free", "make room: calls are refused on a full disk")
        else:
            yield ok(f"{free / 2**30:,.1f} GiB are free")

    def _clock(self) -> Diagnoses:
        self._after("state")
        *_, recorded_ms = self._store.journal.tree()
        if (ahead_ms := recorded_ms - int(time.time() * 1000)) > SLACK_MS:
            yield warning(
                f"the workspace's clock is {timedelta(seconds=ahead_ms // 1000)} ahead of this machine's",
                "if the machine's time is wrong, set it; else run `broker clock reset`",
            )
        else:
            yield ok("the workspace's clock is not ahead of this machine's")

    def _certificate(self) -> Diagnoses:
        self._after("state")
        certificate = checked_certificate(self._workspace, self._store)
        yield _expiry("the workspace's certificate", certificate, _RENEW)

    def _listening(self) -> Diagnoses:
        self._after("certificate")
        api, workbench = self._config.host, self._config.workbench
        public_workbench(self._workspace, workbench)
        places = " and ".join(addresses(self._workspace, api))
        yield ok(f"the API listens on {places}" + (f", as {api.url}" if api.url else ""))
        ports = [api.port or (api.url and api.url.port), workbench.port]
        ports.append(workbench.public_url and (workbench.public_port or workbench.public_url.port))
        for port in {port for port in ports if port and ports.count(port) > 1}:
            yield warning(f"the port {port} is given twice", "give the API and the Workbench a port each")
        for table, own, url in (("host", api, api.url), ("workbench", workbench, workbench.public_url)):
            if own.certificate and own.key and url:
                certificate, _ = own_certificate(self._workspace, own.certificate, own.key, url)
                yield _expiry(f"`{table}.certificate`", certificate, "replace it, and restart the host")

    def _credential(self) -> Diagnoses:
        self._after("state")
        path = self._workspace.owner_credential
        if not path.exists():
            yield warning("owner.json is missing", "restart the host, which issues a new one")
            return
        check_owner(self._workspace, self._store)
        yield ok("owner.json holds the owner's token")

    def _host(self) -> Diagnoses:
        workspace = self._workspace
        if not (workspace.host_file.exists() and is_locked(workspace)):
            yield ok("it is not running")
            return
        self._after("certificate", "credential")
        endpoint = Endpoint(workspace)
        url = endpoint.address()
        try:
            # A client would wait a minute and a half for a host that hangs.
            info = httpx2.get(
                f"{url}/v1/info", verify=endpoint.tls, timeout=_ANSWER_WITHIN_S, trust_env=False
            )
        except httpx2.HTTPError as error:
            raise SetupError("no_answer", f"it runs, but {url} does not answer: {error}") from None
        if not workspace.state.exists() and not info.json()["ready"]:
            yield ok(f"it stands by at {url}")
            return
        with Owner(root=workspace.root) as owner:
            self._health = result_of(owner.act("status"))
        yield ok(f"it answers at {url}")
        for name, part in self._health.items():
            for _, problem in problems(part) if name not in ("upstreams", "hosts") else ():
                yield warning(f"{name}: {problem}", _HOST_FIXES.get(name, "read the host's log"))

    def _policies(self) -> Diagnoses:
        self._after("configuration", "state")
        folder = self._workspace.policies
        review = review_rules(folder, self._catalog)
        findings = [finding for finding in review.findings if finding.severity != "note"]
        for finding in findings:
            report = failed if finding.severity == "error" else warning
            yield report(f"{finding.place}: {finding.message}", finding.hint or "see `broker policy check`")
        if any(finding.severity == "error" for finding in review.findings):
            return
        if guarantees := read_guarantees(folder):
            for result in prove(load_policy(folder, self._catalog), guarantees, self._catalog).failures:
                message = f"the guarantee `{result.id}` is {result.status}, so no host takes up these rules"
                yield failed(f"{result.file}:{result.line}: {message}", "see `broker policy prove`")
        running = self._health.get("policy_digest")
        if running and running != load_policy(folder, self._catalog).digest:
            message = "the host decides by other rules or tools than the files now give"
            yield warning(message, "run `broker policy reload`; if broker.toml has changed, restart the host")
        elif not findings:
            yield ok(f"{review.rules} rules are valid" + (", and in force" if running else ""))

    def _upstreams(self) -> Diagnoses:
        if not self._config.upstreams:
            yield ok("there are none")
        for name, upstream in self._config.upstreams.items():
            yield check_upstream(self._workspace, name, upstream, self._health.get("upstreams"))

    def _secrets(self) -> Diagnoses:
        config = self._config
        faults = [
            *unreadable_secrets(
                self._workspace, [end.key for end in config.front_ends.values()], "a front end"
            ),
            *unreadable_secrets(
                self._workspace, [s for hook in config.webhooks for s in hook.secrets], "a webhook"
            ),
            *unreadable_secrets(self._workspace, _provider_secrets(config), "`[sign_in]`"),
        ]
        yield from faults
        if not (config.front_ends or config.webhooks or config.sign_in):
            yield ok("no front end or webhook needs one")
        elif not faults:
            self._after("state", "policies")
            # Making these reads and checks every key, and writes nothing.
            Host(self._workspace, config, self._store, Clock(), ())
            yield ok("those of the front ends, webhooks and sign-in can be used")


def _provider_secrets(config: Config) -> list[Secret]:
    return [config.sign_in.client_secret] if config.sign_in and config.sign_in.client_secret else []


def _guarded(check: Callable[[], Diagnoses], general_fix: str) -> Diagnoses:
    try:
        yield from check()
    except _Blocked as blocked:
        yield Diagnosis("skipped", f"mend {blocked} first")
    except BrokerError as error:
        yield failed(error.message, error.hint or general_fix)
    except OSError as error:
        yield failed(str(error), "check that the file is there, and that this user may read it")
    except StateError as error:
        yield failed(f"cannot read the state: {error}", advice(error, _RESTORE))


def _expiry(what: str, certificate: x509.Certificate, fix: str) -> Diagnosis:
    end = certificate.not_valid_after_utc
    if end - datetime.now(UTC) < _RENEW_WITHIN:
        return warning(f"{what} expires on {end:%Y-%m-%d}", fix)
    return ok(f"{what} is valid until {end:%Y-%m-%d}")
