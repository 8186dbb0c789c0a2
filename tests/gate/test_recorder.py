"""Receipts and usage wait in memory for their commit. Whatever is rolled back, the disk stays true."""

from contextlib import closing, suppress
from random import Random

import pytest

from broker.domain.errors import Refusal
from broker.domain.grants import NOTHING, Usage
from broker.domain.merkle import Frontier, leaf_hash
from broker.gate.clock import Clock
from broker.gate.recorder import Recorder
from broker.state.outbox import read_outbox
from broker.state.store import Store, create_state

pytestmark = pytest.mark.anyio

GRANTS = ["a", "b", "c"]


def spent(receipts, grant_id):
    return sum((charges.get(grant_id, NOTHING) for _, charges in receipts), NOTHING)


@pytest.mark.parametrize("seed", range(5))
async def test_only_the_receipts_of_committed_units_are_counted_stored_and_announced(seed, tmp_path):
    random, path = Random(seed), tmp_path / "state.sqlite"
    create_state(path)
    store = Store(path)
    recorder, kept, announced = Recorder(store, Clock()), [], []
    recorder.listeners.append(lambda receipt: announced.append(receipt.seq))

    def unit(depth):
        before = len(kept)
        with suppress(LookupError), store.database:
            for _ in range(random.randrange(4)):
                if depth and random.random() < 0.3:
                    unit(depth - 1)
                    continue
                charges = {name: Usage(1, random.randrange(99)) for name in random.sample(GRANTS, 2)}
                kept.append((recorder.append("system", charges=charges), charges))
                name = random.choice(GRANTS)
                assert store.grants.used(name) == spent(kept, name)
            if random.random() < 0.3:
                del kept[before:]
                raise LookupError

    for _ in range(30):
        before, lost = len(kept), random.random() < 0.2
        # After a fault, a unit commits by itself unless it is inside another.
        with suppress(Refusal), store.database:
            for _ in range(random.randrange(5)):
                unit(2)
            if lost:
                del kept[before:]
                store.database.execute("INSERT INTO no_such_table VALUES (1)")
        await store.database.durable()
    store.close()

    assert [ref.seq for ref, _ in kept] == announced == list(range(recorder.committed))
    assert recorder.committed > 20
    with closing(Store(path)) as reopened, read_outbox(path) as outbox:
        assert all(reopened.grants.used(name) == spent(kept, name) for name in GRANTS)
        leaves = [leaf_hash(body) for lines in outbox.batches(0) for body in lines.split(b"\n")]
        assert [leaf.hex() for leaf in leaves] == [ref.hash for ref, _ in kept]
        tree = Frontier()
        tree.extend(leaves)
        assert (outbox.size, outbox.frontier) == (tree.size, tree.pack())


@pytest.mark.parametrize("another_unit", [False, True])
async def test_nothing_is_stored_of_a_transaction_that_sqlite_rolled_back_itself(another_unit, tmp_path):
    path = tmp_path / "state.sqlite"
    create_state(path)
    with closing(Store(path)) as store:
        recorder = Recorder(store, Clock())

        def unit():
            with store.database:
                store.settings.set("effect", "done")
                recorder.append("system", charges={"a": Usage(1)})

        unit()
        store.database.execute("ROLLBACK")  # As SQLite does when a read between units meets an I/O error.
        with pytest.raises(Refusal, match="cannot write"):
            unit() if another_unit else await store.database.durable()
        assert store.settings.get("effect") is None
        assert (store.journal.first_seq(), store.grants.used("a")) == (None, NOTHING)
        unit()
        assert (recorder.committed, store.grants.used("a")) == (1, Usage(1))
