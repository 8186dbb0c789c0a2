import os
import unicodedata

import pytest

from broker.arguments import paths
from broker.domain.errors import Refusal


@pytest.mark.parametrize(
    "given",
    ["", "relative", "/a\0b", "/a/.env ", '/a/.env"', "/a\\b", "/$HOME/a", "/${home}", "/" + "a" * 5000, 7],
)
def test_a_path_that_could_mean_another_is_refused(given):
    with pytest.raises(Refusal):
        paths.resolve(given, "path", None)


@pytest.mark.parametrize("name", ["$id.tsx", "Outer$Inner.class", "~$report.docx"])
def test_a_dollar_sign_in_an_ordinary_name_is_no_variable(tmp_path, name):
    assert paths.resolve(name, "path", tmp_path) == str(tmp_path / name)


def test_a_link_is_resolved_even_behind_a_loop_or_another_unicode_form(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "café").symlink_to("target")
    for sent in ("loop/../café", "missing/../café", unicodedata.normalize("NFD", "café")):
        assert paths.resolve(sent, "path", tmp_path) == str(tmp_path / "target")


def test_a_link_to_a_name_that_is_not_text_is_refused(tmp_path):
    os.symlink(b"caf\xe9", tmp_path / "link")  # noqa: PTH211
    with pytest.raises(Refusal, match="not UTF-8"):
        paths.resolve("link", "path", tmp_path)


def test_where_the_disk_ignores_case_rules_get_the_spelling_on_disk(tmp_path, monkeypatch):
    (tmp_path / ".env").touch()
    exists = os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: exists(path) or path.lower().endswith("/.env"))
    assert paths.resolve(".ENV", "path", tmp_path) == str(tmp_path / ".env")
    assert paths.resolve("New", "path", tmp_path) == str(tmp_path / "New")


def test_a_call_lists_a_folder_once_and_names_only_so_much(tmp_path, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    names = [f"é{number}" for number in range(50)]
    assert len(paths.resolve_arguments({"all": names}, ["all"], tmp_path)) == 50
    assert listed.count(str(tmp_path)) == 1
    with pytest.raises(Refusal, match="20000 parts"):
        paths.resolve_arguments({"all": ["/a" * 2000] * 11}, ["all"], None)
