"""Real hosts that share a state in PostgreSQL."""

import httpx2

from broker.client import Client
from broker.connection import Endpoint
from tests import postgres
from tests.harness import copy_empty_archive, eventually
from tests.promise.hosts import ForkedHost, command
from tests.promise.support import ONE_WORKER


def first_host(folder, *, config=ONE_WORKER, url=None, rules="", **keys):
    copy_empty_archive(root := folder / "workspace")
    return ForkedHost(folder, config=config + postgres.state_table(root, url, **keys), rules=rules)


def standby_of(host, folder, *flags, url=None):
    """It is not started. Its tools act on the same world."""
    done = command("standby", folder / "workspace", "--root", host.root)
    assert done.exit_code == 0, done.output
    if url:
        postgres.point(folder / "workspace", url)
    standby = ForkedHost(folder)
    standby.world, standby.flags = host.world, flags
    return standby


def readiness(host):
    """The status of /v1/ready, or None while nothing answers."""
    try:
        verify = Endpoint(host.workspace).tls
        return httpx2.get(f"{host.url}/v1/ready", verify=verify, trust_env=False, timeout=10).status_code
    except httpx2.HTTPError:
        return None


def becomes_active(host):
    eventually(lambda: readiness(host) == 200 or not host.runs, 90)
    assert host.runs, host.log.read_text()


def at(host, client):
    """The same client and grant, sent to another host."""
    return host._kept(Client(client.credential, client.grant_id, root=host.root))
