import shutil

import pytest

from broker.workspace import Workspace
from tests.audit.scribe import Scribe, tell_story


@pytest.fixture
def scribe(tmp_path):
    # DuckDB takes these paths as SQL text, and some as patterns.
    scribe = Scribe(tmp_path / "the owner's [1] é")
    yield scribe
    scribe.close()


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """The scribe of `tell_story`, all archived. Read it, and change only a `copy`."""
    scribe = Scribe(tmp_path_factory.mktemp("story"))
    tell_story(scribe)
    scribe.close()
    return scribe


@pytest.fixture
def copy(story, tmp_path):
    return Workspace(shutil.copytree(story.workspace.root, tmp_path / "copy"))
