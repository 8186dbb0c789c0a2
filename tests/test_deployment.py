"""The files of deploy/, with their paths and ports moved. No container or service manager runs."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from broker.client import Client, Owner, result_of
from tests import postgres
from tests.forking import forking_command
from tests.harness import eventually

CHECKOUT = Path(__file__).parents[1]
DEPLOY = CHECKOUT / "deploy"
UNIT = (DEPLOY / "broker@.service").read_text()
GUIDE = re.findall(r"```\w+\n(.*?)```", (CHECKOUT / "docs/deployment.md").read_text(), re.DOTALL)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done


class Machine:
    """Stands in for Docker and systemd. A volume is a folder, and a service is a process."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
            self._moves = {"8443": a.getsockname()[1], "8444": b.getsockname()[1]}
        self._moves |= {
            "0.0.0.0": "127.0.0.1",
            "${BROKER_NAME:-localhost}": "localhost",
            "database:5432/broker": f"127.0.0.1:{postgres.shared().port}/deployed",
            "//broker:": "//deployed:",
            "/run/secrets": folder / "mounted",
            "/opt/broker/bin/": "",
            "/var/lib": folder,
            "%i": "sales",
        }
        for script in ("broker-host", "make-secrets"):
            (folder / script).write_text(self.moved((DEPLOY / script).read_text()))
            (folder / script).chmod((DEPLOY / script).stat().st_mode)
        path = [folder, stack.enter_context(forking_command()), Path(sys.executable).parent, os.defpath]
        self.env = os.environ | {
            "PATH": os.pathsep.join(map(str, path)),
            "BROKER_ROOT": str(folder / "laptop"),
        }
        self.compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())

    def moved(self, text, volumes=()):
        moves = {target: self.folder / name for name, target in (v.split(":") for v in volumes)} | self._moves
        return re.sub("|".join(map(re.escape, moves)), lambda found: str(moves[found[0]]), text)

    def start(self, command, **env):
        process = self._stack.enter_context(subprocess.Popen(command, env=self.env | env, cwd=self.folder))
        self._stack.callback(process.terminate)
        return process

    def up(self, name):
        """Returns once the service is healthy, or has completed."""
        service = self.compose["services"][name]
        root = self.moved(service["environment"]["BROKER_ROOT"], service["volumes"])
        command = [self.moved(word, service["volumes"]) for word in service["command"]]
        process = self.start(command, BROKER_ROOT=root)
        if service["restart"] == "no":
            assert process.wait(120) == 0
        else:
            eventually(lambda: Path(root, "host.json").exists() or process.poll() is not None, 120)
            assert self.is_healthy(root)
        return process

    def is_healthy(self, root):
        check = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", (DEPLOY / "Containerfile").read_text())[1])
        return self.start(check, BROKER_ROOT=str(root)).wait(60) == 0

    def shell(self, code):
        return run("sh", "-ec", self.moved(code), cwd=self.folder, env=self.env, input="y\n").stdout


def test_the_compose_file_and_the_unit_serve_two_teams_from_one_database(tmp_path):
    with ExitStack() as stack:
        machine = Machine(tmp_path, stack)
        machine.shell(GUIDE[0].splitlines()[0])
        assert (tmp_path / "secrets").stat().st_mode & 0o077 == 0
        (mounted := tmp_path / "mounted").mkdir()
        for name, secret in machine.compose["secrets"].items():
            shutil.copy(tmp_path / secret["file"], mounted / name)
        with postgres.shared().connect() as database:
            password = (mounted / "database_password").read_text().strip()
            database.execute(f"CREATE ROLE deployed LOGIN PASSWORD '{password}'")
            database.execute("CREATE DATABASE deployed OWNER deployed")

        first, *_ = map(machine.up, ["host-a", "make-standby", "host-b", "make-standby"])
        assert machine.moved("localhost:8444") in (tmp_path / "host-b/host-b/broker.toml").read_text()
        shutil.copy(tmp_path / "host-a/host-a/owner.json", tmp_path / "secrets")
        printed = machine.shell(GUIDE[1])
        *_, url, _, ca, _, credential = json.loads(printed[printed.index("{") :])["mcpServers"]["coder"][
            "args"
        ]
        with Client(credential, url=url, ca=ca) as agent:
            before = agent.call("tasks.discover")
            first.terminate()
            assert first.wait(60) == 0
            assert agent.call("tasks.discover").remaining.tool_calls == before.remaining.tool_calls - 1
            assert agent.connection.endpoint.address() == machine.moved("https://localhost:8444")
        assert not machine.is_healthy(tmp_path / "host-a/host-a")

        command = shlex.split(machine.moved(re.search("ExecStart=(.*)", UNIT)[1]))
        (root := Path(command[-1])).mkdir(parents=True)
        (root / "broker.toml").write_text(GUIDE[-1])
        team = machine.start(command, BROKER_DATABASE=(mounted / "database_url").read_text())
        eventually(lambda: (root / "host.json").exists() or team.poll() is not None, 120)
        assert "0 live" in machine.shell(GUIDE[2].rpartition(" -- ")[2])
        with Owner(root=root) as owner:
            assert [host["role"] for host in result_of(owner.act("status"))["hosts"]] == ["active"]


def test_the_wheel_builds_from_what_the_containerfile_copies(tmp_path):
    copies = re.findall(r"^COPY (?!--)(.*) \S+$", (DEPLOY / "Containerfile").read_text(), re.MULTILINE)
    for name in " ".join(copies).split():
        assert f"\n!{name}\n" in (DEPLOY / "Containerfile.dockerignore").read_text()
        (tmp_path / name).symlink_to(CHECKOUT / name)
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=tmp_path)
    assert list(tmp_path.glob("dist/broker-*.whl"))


@pytest.mark.parametrize(
    "command",
    [
        "shellcheck broker-host make-secrets",
        "systemd-analyze verify ./broker@.service",
        "systemd-analyze security --offline=true --threshold=20 ./broker@.service",
    ],
)
def test_the_linters_find_nothing(command, tmp_path):
    if not shutil.which(program := command.split()[0]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    shutil.copytree(DEPLOY, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("secrets"))
    (tmp_path / "broker@.service").write_text(UNIT.replace("/opt/broker/bin/broker", sys.executable))
    assert run(*command.split(), cwd=tmp_path).stderr == ""
