"""The doctor's checks of what broker.toml points to: upstreams and secrets. They start nothing."""

import os
import shlex
import shutil
from collections.abc import Iterator
from typing import Any

from broker.config.secrets import Secret, read_secret
from broker.config.upstreams import Upstream
from broker.domain.errors import SetupError, quoted
from broker.ops.diagnosis import Diagnosis, failed, ok, warning
from broker.upstream.address import own_trust, read_address
from broker.upstream.pins import read_pins
from broker.workspace import Workspace, expand_home


def check_upstream(
    workspace: Workspace, name: str, upstream: Upstream, served: dict[str, Any] | None
) -> Diagnosis:
    """`served` is a running host's account of its upstreams."""
    accept = f"run `broker upstream accept {name}`"
    if (pins := read_pins(workspace, name)) is None:
        return warning(f"{name} is not accepted, so it has no tools", accept)
    if served is None:
        fine = ok(f"{name} has {len(pins.tools)} accepted tools; `broker upstream diff {name}` would try it")
        return _obstacle(workspace, name, upstream) or fine
    if (live := served.get(name)) is None:
        return warning(f"{name} is not served by the running host", accept)
    cause, asks, _ = (live["problem"] or "").partition(fix := f"run `broker upstream login {name}`")
    if asks:
        return (failed if live["state"] == "needs login" else warning)(f"{name}: {cause.rstrip('; ')}", fix)
    if live["state"] == "down":
        fix = f"mend the server or `[upstreams.{name}]`; the host keeps trying to reach it"
        return failed(f"{name} is down: {live['problem']}", fix)
    if live["problem"]:
        return warning(f"{name}: {live['problem']}", accept)
    people = f"; {live['linked']} linked, {live['connected']} connected" if "linked" in live else ""
    return ok(f"{name} is {live['state']}, with {live['tools']} tools{people}")


def _obstacle(workspace: Workspace, name: str, upstream: Upstream) -> Diagnosis | None:
    """What would keep a host from connecting, as far as that shows without trying."""
    if fault := next(unreadable_secrets(workspace, upstream.secrets, f"the upstream {name}"), None):
        return fault
    try:
        address = read_address(name, upstream, workspace)
        for path in filter(None, [address.cwd, address.ca]):
            if not path.exists():
                return failed(f"{name}: {path} does not exist", f"make it, or correct `[upstreams.{name}]`")
        if address.ca:
            own_trust(address.ca)
    except SetupError as error:
        return failed(f"{name}: {error.message}", f"mend it, or correct `[upstreams.{name}]`")
    for program in address.command[:1]:
        located = address.cwd / program if os.sep in program else program
        if not shutil.which(located, path=address.env.get("PATH")):
            message = f"{name}: there is no program {quoted(address.scrubber.text(program), 400)}"
            return failed(message, f"install it, or give its absolute path in `[upstreams.{name}]`")
    return None


def unreadable_secrets(workspace: Workspace, secrets: list[Secret], purpose: str) -> Iterator[Diagnosis]:
    for secret in secrets:
        try:
            read_secret(secret, workspace, purpose)
        except SetupError as error:
            if secret.file:
                path = shlex.quote(str(workspace.root / expand_home(secret.file)))
                yield failed(error.message, f"write the secret to {path}, with mode 600")
            else:
                # The host may well be started with another environment than ours.
                yield warning(error.message, f"see that {secret.env} is set where the host starts")
