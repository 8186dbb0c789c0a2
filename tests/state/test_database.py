from contextlib import closing, suppress
from itertools import product

import pytest

from broker.state.store import Store, create_state
from tests.postgres import location


@pytest.mark.anyio
@pytest.mark.parametrize("on_server", [False, True])
async def test_a_unit_that_fails_takes_back_its_own_writes_wherever_it_stands_in_a_transaction(
    tmp_path, on_server
):
    create_state(location(tmp_path, on_server))
    with closing(Store(location(tmp_path, on_server))) as store:
        for failures in product([False, True], repeat=3):
            names = [f"{failures} {place}" for place in range(3)]
            for name, fails in zip(names, failures, strict=True):
                with suppress(LookupError), store.database:
                    store.settings.set(name, "written")
                    if len(names) == names.index(name) + 1:
                        assert store.settings.get(name)  # A read sends what was held back.
                    if fails:
                        raise LookupError
            await store.database.durable()
            assert tuple(store.settings.get(name) is None for name in names) == failures
