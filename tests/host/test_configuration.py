import pytest

from broker.config import Config, load_config
from broker.config.secrets import Secret, read_secret
from broker.domain.errors import SetupError
from broker.host.catalog import load_catalog
from broker.workspace import Workspace

TEXT = '[host]\nport = 8443\n[tools."simulation.start"]\nband = "elevated"\n'


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def test_the_workspace_is_the_given_folder_before_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("BROKER_ROOT", str(tmp_path / "a"))
    monkeypatch.chdir(tmp_path)
    assert [Workspace.locate(root).root.name for root in (None, "b", "~no-such-user")] == [
        "a",
        "b",
        "~no-such-user",
    ]


def test_a_broken_link_is_not_taken_for_no_file(workspace):
    workspace.config.symlink_to("moved.toml")
    with pytest.raises(SetupError, match="link to nothing"):
        load_config(workspace)


def test_the_file_is_optional(workspace):
    assert load_config(workspace) == Config()


@pytest.mark.parametrize(
    "text",
    [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), TEXT.replace('"simulation.start"', "simulation.start")],
)
def test_a_file_as_people_save_or_type_it_means_the_same(workspace, text):
    workspace.config.write_bytes(text.encode())
    assert load_config(workspace).host.port == 8443
    bands = {tool.id: tool.band for tool in load_catalog(workspace).tools}
    assert bands["simulation.start"] == "elevated"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"[host]\nprot = 1", "did you mean `port`"),
        (b"port = 8443", "it belongs inside `host` or `workbench`"),
        (b'[tools."simulation.start"]\nlabels = "private"', "should be a list"),
        (b"[bounds]\npage_item = 1", "did you mean `page_items`"),
        (b"[bounds]\npage_items = 0", "`bounds.page_items`"),
        (b'[host]\nport = "1"', "without quotes"),
        (b"[telemetry]\ninterval_s = nan", "`telemetry.interval_s`"),
        (b"[host]\nport = ", "not valid TOML"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"a = " + b"9" * 5000, "not valid TOML"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode() + b"[tools.simulation.start]", "given twice"),
        (b'[tools."simulation.strat"]', "did you mean `simulation.start`"),
        (b'[tools."simulation.start"]\nband = "read_only"', "cannot lower"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_fault_names_the_file_and_the_cause(workspace, content, said):
    workspace.config.write_bytes(content)
    with pytest.raises(SetupError, match=r"broker\.toml") as caught:
        load_catalog(workspace)
    assert said in str(caught.value)


def test_a_secret_comes_from_a_file_or_the_environment_and_is_never_empty(workspace, monkeypatch):
    (workspace.root / "key").write_bytes(b"\xef\xbb\xbfone\r\n")
    monkeypatch.setenv("KEY", "two")
    monkeypatch.setenv("EMPTY", " ")
    assert [read_secret(s, workspace, "it") for s in (Secret(file="key"), Secret(env="KEY"))] == [
        "one",
        "two",
    ]
    for missing in (Secret(env="EMPTY"), Secret(file="~no-such-user/key")):
        with pytest.raises(SetupError, match=r"EMPTY|no-such-user"):
            read_secret(missing, workspace, "it")
