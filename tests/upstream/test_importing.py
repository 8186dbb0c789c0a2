"""A client's configuration gives the table that runs its server as that client would."""

import json
import sys
import tomllib

import pytest

from broker.domain.errors import BrokerError
from broker.upstream import importing
from broker.upstream.client_files import read_client_file
from broker.upstream.settings import Settings
from broker.upstream.variables import Filled
from broker.workspace import Workspace
from tests.harness import write_workspace
from tests.upstream.support import ACT, Scripted, governed, tool, upstream_cli

URL = "https://mcp.example.com/mcp"
KEY = "k3Jd9sLq0Zx8Vb2Nm4Tw"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The command runs outside it."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TOKEN", "from-the-environment")
    monkeypatch.setenv("REGION", "eu-west-1")
    monkeypatch.delenv("UNSET", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "workspace"


def save(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def drafted(file):
    source, workspace = read_client_file(file), Workspace(file.parent / "workspace")
    return importing.draft(workspace, "s", source, "s", lambda name: Filled(f"typed-{name}", secret=True))


def draft_of(project, file=".mcp.json", **entry):
    entry = entry if "url" in entry else {"command": "srv"} | entry
    return drafted(save(project / file, {"mcpServers": {"s": entry}}))


def tables(root):
    return tomllib.loads((root / "broker.toml").read_text()).get("upstreams", {})


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".mcp.json", '{"mcpServers": {"s": {"command": "srv", "args": ["a//b", 7], "env": null}}}'),
        (".mcp.json", '{"s": {"command": "srv", "args": ["a//b", "7"]}}'),
        (".cursor/mcp.json", '\ufeff{"mcpServers": {"s": {"command": "srv \'a//b\' 7"}}}\r\n'),
        (".vscode/mcp.json", '// A\n{"servers": {/* b */ "s": {"command": "srv", "args": ["a//b", 7,],},},}'),
        (".vscode/settings.json", '{"mcp": {"servers": {"s": {"command": "srv", "args": ["a//b", 7]}}}}'),
        (
            ".zed/settings.json",
            '{"context_servers": {"s": {"command": {"path": "srv", "args": ["a//b", 7]}}}}',
        ),
        (".codex/config.toml", 'model = "m"\n[mcp_servers.s]\ncommand = "srv"\nargs = ["a//b", "7"]'),
    ],
)
def test_each_clients_file_gives_the_same_server_in_the_project(project, file, text):
    assert drafted(save(project / file, text)).table == {"command": ["srv", "a//b", "7"], "cwd": str(project)}


def test_of_claude_codes_projects_the_current_one_is_read(project, monkeypatch):
    projects = {str(project): {"mcpServers": {"s": {"command": "ours"}}}}
    projects["/other"] = {"mcpServers": {"s": {"command": "theirs"}}}
    file = save(project.parent / "home/.claude.json", {"projects": projects})
    with pytest.raises(BrokerError, match="only for other projects"):
        drafted(file)
    monkeypatch.chdir(project)
    assert drafted(file).table == {"command": ["ours"], "cwd": str(project)}


@pytest.mark.parametrize(
    ("file", "given", "wanted"),
    [
        (".mcp.json", "${PWD}", "PROJECT"),
        (".mcp.json", "${CLAUDE_PLUGIN_ROOT}/a", "PROJECT/a"),
        (".vscode/mcp.json", "${workspaceFolder}${/}a", "PROJECT/a"),
        (".mcp.json", "${REGION}", "eu-west-1"),
        (".mcp.json", "${UNSET:-a:b}", "a:b"),
        (".mcp.json", "${UNSET:-}", ""),
        (".mcp.json", "${OWN}/a", "mine/a"),
        (".mcp.json", "${TOKEN}", {"env": "TOKEN"}),
        (".mcp.json", "${TOKEN:-}", {"env": "TOKEN"}),
        (".mcp.json", "$TOKEN", {"env": "TOKEN"}),
        (".cursor/mcp.json", "Bearer ${env:TOKEN}", {"env": "TOKEN", "prefix": "Bearer "}),
        (".mcp.json", "a-$REGION", "a-$REGION"),
        (".gemini/settings.json", "a-$REGION", "a-eu-west-1"),
        (".mcp.json", True, "true"),
        (".mcp.json", 0.5, "0.5"),
    ],
)
def test_a_value_is_read_as_its_client_reads_it(project, file, given, wanted):
    table = draft_of(project, file, args=[given], env={"OWN": "mine", "V": given, "NOTHING": None}).table
    wanted = wanted.replace("PROJECT", str(project)) if isinstance(wanted, str) else wanted
    assert (table["command"], table["env"]) == (["srv", wanted], {"OWN": "mine", "V": wanted})


def test_codex_has_no_variables_but_names_those_that_it_hands_on(project):
    text = '[mcp_servers.s]\ncommand = "srv"\nargs = ["${REGION}"]\nenv_vars = ["TOKEN", "REGION", "UNSET"]'
    made = drafted(save(project / ".codex/config.toml", text))
    assert made.table["command"] == ["srv", "${REGION}"]
    assert (made.table["env"], made.unset) == ({"TOKEN": {"env": "TOKEN"}, "REGION": "eu-west-1"}, ["UNSET"])
    text = f'[mcp_servers.s]\nurl = "{URL}"\nbearer_token_env_var = "TOKEN"\ntool_timeout_sec = 90'
    assert drafted(save(project / ".codex/config.toml", text)).table == {
        "url": URL,
        "headers": {"Authorization": {"env": "TOKEN", "prefix": "Bearer "}},
        "timeout_s": 90,
    }


def test_an_env_file_is_read_under_the_entrys_own_env(project):
    save(project / ".env", '# A\nexport MODE=file\nSAFE="read only"\nAPI_KEY=hunter${2}\n')
    made = draft_of(project, envFile="${workspaceFolder}/.env", env={"MODE": "own"})
    assert made.table["env"] == {
        "MODE": "own",
        "SAFE": "read only",
        "API_KEY": {"file": "upstreams/s.secrets/API_KEY"},
    }
    assert list(made.secrets.values()) == ["hunter${2}"]


@pytest.mark.parametrize(
    ("entry", "secrets"),
    [
        ({"url": URL, "headers": {"X-MCP-Toolsets": "issues", "X-MCP-Readonly": True, "X-Page": 1000}}, []),
        ({"url": URL, "headers": {"Accept": "application/json", "X-Org-Id": "acme"}}, []),
        ({"env": {"MAX_TOKENS": 4096, "AUTH_MODE": "oauth", "JIRA_PROJECT_KEY": "DEMO"}}, []),
        ({"args": ["--max-tokens", "4096", "--no-auth", "serve", f"image@sha256:{'a1' * 32}"]}, []),
        (
            {"url": URL, "headers": {"X-Acme": "hunter2", "X-Pin": 4711, "X-Team": KEY}},
            ["hunter2", "4711", KEY],
        ),
        ({"url": f"{URL}?api_key=hunter2"}, [f"{URL}?api_key=hunter2"]),
        ({"env": {"DB_PASS": "hunter2", "apiKey": "hunter3", "OTHER": KEY}}, ["hunter2", "hunter3", KEY]),
        ({"args": ["-e", "API_KEY=hunter2", "--header", "X-Api-Key: hunter3"]}, ["hunter2", "hunter3"]),
        ({"args": ["a/${TOKEN}", "${input:x}"]}, ["a/from-the-environment", "typed-x"]),
    ],
)
def test_only_a_secret_is_taken_out(project, entry, secrets):
    made = draft_of(project, **entry)
    assert list(made.secrets.values()) == secrets
    assert not any(secret in json.dumps(made.table | {"cwd": None}) for secret in secrets)


@pytest.mark.parametrize(
    ("entry", "kept"),
    [
        ({"disabledTools": ["a"]}, {"exclude_tools": ["a"]}),
        ({"excludeTools": ["a"], "includeTools": ["b"]}, {"exclude_tools": ["a"], "include_tools": ["b"]}),
        ({"enabled_tools": [], "disabled_tools": []}, {"include_tools": []}),
        ({"tools": ["a"]}, {"include_tools": ["a"]}),
        ({"tools": ["*"], "sandboxEnabled": False, "alwaysAllow": ["a"]}, {}),
    ],
)
def test_a_restriction_is_kept(project, entry, kept):
    assert draft_of(project, **entry).table == {"command": ["srv"], "cwd": str(project), **kept}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"sandboxEnabled": True}, "`sandboxEnabled` confines it"),
        ({"blockedTools": ["a"]}, "`blockedTools` may restrict it"),
        ({"excludeTools": ["a"], "disabledTools": ["b"]}, "`disabledTools` may restrict it"),
        ({"tools": {"a": {"enabled": False}}}, "`tools` may restrict it"),
        ({"excludeTools": "a"}, "excludeTools"),
        ({"envFile": "missing.env"}, "cannot read its `envFile`"),
        ({"args": ["${UNSET}"]}, "`UNSET` is not set"),
        ({"args": ["${command:pick}"]}, "only the client can fill in"),
        ({"envFile": "a\0"}, "NUL character"),
        ({"command": "srv 'a"}, "No closing quotation"),
    ],
)
def test_what_cannot_be_kept_stops_the_import(project, entry, message):
    with pytest.raises(BrokerError, match=message):
        draft_of(project, **entry)


def test_restrictions_outside_the_entry_count_too(project):
    servers = {name: {"command": "srv"} for name in ("s", "off", "denied")}
    rules = {"deny": ["mcp__s__delete", "mcp__denied", "Bash"]}
    save(project / ".claude/settings.json", {"permissions": rules, "disabledMcpjsonServers": ["off"]})
    gemini = {"mcp": {"allowed": ["s", "off"], "excluded": ["off"]}, "tools": {"exclude": ["s__delete"]}}
    for name, more in ((".mcp.json", {}), (".gemini/settings.json", gemini)):
        file = save(project / name, {"mcpServers": servers, **more})
        assert drafted(file).table["exclude_tools"] == ["delete"]
        assert [n for n in servers if importing.reason_to_skip(read_client_file(file), n)] == [
            "off",
            "denied",
        ]


def test_a_broken_file_is_refused_by_its_line_and_not_quoted(project):
    with pytest.raises(BrokerError, match=r"is not JSON: .* on line 2") as caught:
        drafted(save(project / ".mcp.json", '{"key": "hunter2",\n"a" "b"}'))
    assert "hunter2" not in str(caught.value)


def test_an_imported_server_runs_in_its_project_with_only_the_tools_that_it_had(project, root, monkeypatch):
    server = Scripted(project / "data", ACT, tool("delete"))
    save(project / "notes.py", f"import runpy; runpy.run_path({server.command[2]!r})")
    entry = {"command": sys.executable, "args": ["-m", "notes", "./data"], "env": {"A": "${input:pass-word}"}}
    servers = {"s": entry | {"disabledTools": ["del*"], "dev": {}}, "off": entry | {"enabled": False}}
    file = save(project / ".vscode/mcp.json", {"servers": servers})
    assert "set BROKER_INPUT_PASS_WORD" in upstream_cli(root, "import", file, "--yes").stderr
    done = upstream_cli(root, "import", file, input="hunter2\ny\n")
    assert done.exit_code == 0, done.output
    for said in ("not read, of `s`: `dev`", "skipped `off`", "excludes `delete`"):
        assert said in done.stderr
    assert "hunter2" not in done.output + (root / "broker.toml").read_text()
    assert [spec["id"] for spec in json.loads(upstream_cli(root, "list", "s", "--json").stdout)] == ["s.act"]

    monkeypatch.setenv("BROKER_INPUT_PASS_WORD", "hunter2")
    save(file, {"servers": {"s": entry | {"disabledTools": ["del*", "act"]}}})
    assert "differs in `exclude_tools`" in upstream_cli(root, "import", file, "--yes").stderr


@pytest.mark.anyio
async def test_an_excluded_tool_cannot_be_called_and_is_not_held_back(tmp_path):
    server = Scripted(tmp_path / "s", ACT, tool("delete"), tool("other"))
    table = server.table(more='include_tools = ["act", "delete"]\nexclude_tools = ["delete"]')
    async with governed(tmp_path, table) as (host, _):
        offered = [each["id"] for each in (await host.act("discover"))["tools"]]
        assert [name for name in offered if name.startswith("s.")] == ["s.act"]
        assert (await host.act("status"))["upstreams"]["s"]["held_back"] == []


@pytest.mark.parametrize(("works", "answer"), [(False, "y"), (True, "n")])
def test_an_add_that_fails_or_is_declined_leaves_nothing(tmp_path, root, works, answer):
    write_workspace(root, "# Mine.\n")
    command = Scripted(tmp_path / "s").command if works else ["no-such-program"]
    done = upstream_cli(root, "add", "s", "--env", "API_KEY=hunter2", "--", *command, input=answer)
    assert (done.exit_code, (root / "broker.toml").read_text().strip()) == (1, "# Mine.")
    assert list((root / "upstreams").iterdir()) == []


def test_a_wikis_path_is_not_taken_for_a_file(tmp_path, root):
    path = {"path": {"type": "string"}}
    tools = {
        "get_page": "Get a page of the wiki by its path.",
        "call": "Call the API. Give the request path.",
        "export_wiki": "Save the wiki to a file.",
        "read": "",
    }
    server = Scripted(tmp_path / "s", *(tool(name, path, description=text) for name, text in tools.items()))
    done = upstream_cli(root, "add", "s", "--yes", "--", *server.command)
    assert tables(root)["s"]["tools"] == {"export_wiki": {"paths": ["path"]}, "read": {"paths": ["path"]}}
    assert "`path` of `get_page` seems not to be a file" in done.stderr


@pytest.mark.parametrize(
    ("entry", "client", "unread"),
    [
        ({"oauth": True}, {}, []),
        ({"oauth": {"enabled": False, "scopes": ["a"]}}, None, []),
        ({"oauth": {}, "headers": {"Authorization": "Bearer ${TOKEN}"}}, None, ["oauth"]),
        (
            {"oauth": {"clientId": "c", "clientSecret": KEY, "scopes": ["a"], "tokenUrl": URL}},
            {"scopes": ["a"]},
            ["oauth.tokenUrl", "oauth.clientId"],
        ),
        (
            {
                "oauth": {
                    "clientId": "c",
                    "clientSecret": "${TOKEN}",
                    "scopes": "a b",
                    "callbackPort": 8080,
                    "authServerMetadataUrl": "https://id.example/.well-known/oauth-authorization-server/eu",
                }
            },
            {
                "id": "c",
                "secret": {"env": "TOKEN"},
                "scopes": ["a", "b"],
                "issuer": "https://id.example/eu",
                "redirect_uri": "http://localhost:8080/callback",
            },
            [],
        ),
    ],
)
def test_an_oauth_entry_becomes_a_shared_login(project, root, entry, client, unread):
    made = draft_of(project, url=URL, **entry)
    Settings(Workspace(root)).add("s", made.table)
    assert (made.table.get("oauth"), made.unread) == (None if client is None else "shared", unread)
    assert made.table.get("oauth_client", {}) == (client or {})
