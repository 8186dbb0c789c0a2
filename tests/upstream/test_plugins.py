import re

import pytest

from broker.domain.errors import Refusal, SetupError
from broker.plugin import Fields, tool
from broker.tools.plugins import plugin_tools
from tests.harness import local_host
from tests.upstream.support import REPOSITORY

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def documented_package(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/upstreams.md").read_text(), re.DOTALL)
    (tmp_path / "notes_plugin.py").write_text(code)
    (about := tmp_path / "notes_plugin-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: notes-plugin\nVersion: 1.0\n")
    entries = "notes = notes_plugin:count_words\nwrong = notes_plugin:Note\nbroken = no_such_module:x\n"
    (about / "entry_points.txt").write_text(f"[broker.tools]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)


async def test_the_documented_plug_in_runs_behind_the_gate(tmp_path):
    (note := tmp_path / "note").write_text("one two three")
    async with local_host(tmp_path, config='plugins = ["notes"]') as host:
        agent = await host.agent(["notes.*"])
        assert await agent.result("notes.count_words", {"path": f"{tmp_path}/x/../note"}) == {"words": 3}
        assert (await agent.call("notes.count_words", {"path": f"{note}s"})).error.code == "no_note"
        denied = await agent.call("notes.count_words", {"path": str(host.workspace.owner_credential)})
        assert denied.error.rules == ("workspace-paths",)
        (other_name := tmp_path / "other").hardlink_to(host.workspace.owner_credential)
        denied = await agent.call("notes.count_words", {"path": str(other_name)})
        assert denied.error.rules == ("workspace-paths",)
        with pytest.raises(Refusal, match="unknown field `Path`"):
            await agent.call("notes.count_words", {"path": str(note), "Path": "/"})


def test_installing_alone_adds_nothing():
    assert plugin_tools([], ()) == []


@pytest.mark.parametrize(
    ("name", "upstreams", "message"),
    [
        ("note", (), "did you mean `notes`"),
        ("wrong", (), "not a tool"),
        ("broken", (), "failed to load"),
        ("notes", ["notes"], "is taken"),
    ],
)
def test_a_faulty_plug_in_is_named(name, upstreams, message):
    with pytest.raises(SetupError, match=message):
        plugin_tools([name], upstreams)


def test_a_misspelt_path_argument_is_an_error():
    def read(arguments: Fields) -> Fields:
        return arguments

    with pytest.raises(TypeError, match="no argument `pth`"):
        tool("a.read", paths=("pth",))(read)
