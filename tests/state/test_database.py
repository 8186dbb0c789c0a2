"""Deferred rows must behave as if each had been written at once."""

from collections import Counter
from contextlib import closing, suppress
from random import Random

import pytest

from broker.domain.errors import Refusal
from broker.state.database import StateError
from broker.state.operations import OperationRow
from broker.state.store import Store, create_state
from tests.postgres import location, sqlite_only

pytestmark = pytest.mark.anyio

KEYS = [("client", name) for name in "abcd"]


def row_of(key, tool):
    return OperationRow(client_id=key[0], operation_id=key[1], tool=tool, fingerprint="", created_at="")


@pytest.fixture
def store(tmp_path):
    create_state(state := location(tmp_path))
    with closing(Store(state)) as store:
        yield store


@pytest.mark.parametrize("seed", range(4))
async def test_nested_units_keep_and_undo_their_own_rows_whenever_those_are_written(seed, store):
    random, model, seen, operations = Random(seed), {}, Counter(), store.operations

    def step(key):
        tool, result = model.get(key, (None, None))
        match random.choice(["save", "save", "save", "get", "find", "result", "delete"]):
            case "save":
                new = str(random.random()), random.choice([None, random.randbytes(2)])
                operations.save(row_of(key, new[0]), new[1])
                model[key] = new[0], new[1] or result
            case "get":
                assert operations.get(key) == (tool and row_of(key, tool))
            case "find":
                assert operations.find(key) == (tool and (row_of(key, tool), ""))
            case "result" if tool:
                assert operations.result(key) == result
            case "delete":
                store.database.execute("DELETE FROM operations WHERE operation_id = ?", key[1:])
                model.pop(key, None)

    def unit(depth):
        before = dict(model)
        with suppress(LookupError), store.database:
            for _ in range(random.randrange(5)):
                unit(depth - 1) if depth and random.random() < 0.3 else step(random.choice(KEYS))
            seen[depth, undone := random.random() < 0.3] += model != before
            if undone:
                model.clear()
                model.update(before)
                raise LookupError

    for _ in range(60):
        for _ in range(random.randrange(5)):
            unit(2)
        await store.database.durable()
        stored = {key: (row.tool, operations.result(key)) for key in KEYS if (row := operations.get(key))}
        assert stored == model
    assert len(+seen) == 6


@sqlite_only
async def test_a_reader_whose_statement_cannot_write_deferred_rows_fails_their_transaction(store):
    database = store.database
    with database:
        store.settings.set("effect", "done")
    database.execute("PRAGMA query_only = ON")
    with database:
        store.operations.save(row_of(KEYS[0], "tool"))
    with pytest.raises(StateError, match="readonly"):  # As from any read, so background tasks outlast it.
        store.settings.get("effect")
    await database.durable()
    assert (store.settings.get("effect"), store.operations.get(KEYS[0])) == (None, None)


async def test_a_unit_that_outlives_its_transaction_does_not_join_the_next(store):
    def unit():
        with store.database:
            store.operations.save(row_of(KEYS[0], "lost"))
            with suppress(Refusal), store.database:
                store.database.peek("SELECT * FROM no_such_table")
            with store.database:
                store.operations.save(row_of(KEYS[1], "without the first"))

    with pytest.raises(Refusal, match="cannot write"):
        unit()
    assert [store.operations.get(key) for key in KEYS[:2]] == [None, None]


@pytest.mark.parametrize("goes_on_with", ["a write", "a deferred row", "a sequel"])
async def test_a_unit_that_goes_on_after_its_transaction_failed_leaves_nothing(goes_on_with, store):
    database, sequels = store.database, []

    def unit():
        with database:
            with suppress(Refusal), database:
                database.peek("SELECT * FROM no_such_table")
            database.after_commit(lambda: sequels.append("ran"), otherwise=lambda: sequels.append("undone"))
            if goes_on_with == "a write":
                store.settings.set("effect", "done")
            elif goes_on_with == "a deferred row":
                store.operations.save(row_of(KEYS[0], "lost"))

    with pytest.raises(Refusal, match="no_such_table"):
        unit()
    with database:
        store.settings.set("next", "done")
    await database.durable()
    assert (store.settings.get("effect"), store.operations.get(KEYS[0]), sequels) == (None, None, ["undone"])
