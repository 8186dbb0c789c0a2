import os

import pytest

from broker.arguments.aliases import with_workspace_aliases


@pytest.fixture
def disk(tmp_path):
    """`volume/data/home` is `home` again, as on macOS. An unresolved link stands in for that."""
    workspace = tmp_path / "home" / "workspace"
    (workspace / "policies").mkdir(parents=True)
    (workspace / "owner.json").touch()
    (tmp_path / "home" / "notes").mkdir()
    (tmp_path / "volume" / "data").mkdir(parents=True)
    (tmp_path / "volume" / "data" / "home").symlink_to(tmp_path / "home")
    os.link(workspace / "owner.json", tmp_path / "innocent.json")
    (tmp_path / "one").touch()
    os.link(tmp_path / "one", tmp_path / "two")
    return tmp_path


@pytest.mark.parametrize(
    ("path", "aliases"),
    [
        ("volume/data/home/workspace", ["home/workspace"]),
        ("volume/data/home/workspace/owner.json", ["home/workspace/owner.json"]),
        ("volume/data/home/workspace/policies/new/a.cedar", ["home/workspace/policies/new/a.cedar"]),
        ("volume/data/home", ["home"]),
        ("volume/data", [""]),
        ("innocent.json", ["home/workspace/owner.json"]),
        ("volume/data/home/notes", []),
        ("home/workspace/owner.json", []),
        ("home/missing/file", []),
        ("two", []),
    ],
)
def test_the_workspace_is_found_by_the_identity_of_its_files(disk, path, aliases):
    found = with_workspace_aliases((str(disk / path),), str(disk / "home" / "workspace"))
    assert found == tuple(str(disk / name) for name in [path, *aliases])


def test_many_hard_links_cost_one_walk_of_the_workspace(disk, monkeypatch):
    walks, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda top: walks.append(top) or walk(top))
    paths, workspace = (
        tuple(str(disk / name) for name in ("one", "two", "innocent.json")),
        disk / "home/workspace",
    )
    assert with_workspace_aliases(paths, str(workspace)) == (*paths, str(workspace / "owner.json"))
    assert len(walks) == 1
