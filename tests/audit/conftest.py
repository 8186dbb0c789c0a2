import shutil

import pytest

from broker.workspace import Workspace
from tests.audit.ledger import Ledger, tell_story


@pytest.fixture
def ledger(tmp_path):
    # DuckDB takes these paths as SQL text, and some as patterns.
    ledger = Ledger(tmp_path / "the owner's [1] é")
    yield ledger
    ledger.close()


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """The ledger of `tell_story`, all archived. Read it, and change only a `copy`."""
    ledger = Ledger(tmp_path_factory.mktemp("story"))
    tell_story(ledger)
    ledger.close()
    return ledger


@pytest.fixture
def copy(story, tmp_path):
    return Workspace(shutil.copytree(story.workspace.root, tmp_path / "copy"))
