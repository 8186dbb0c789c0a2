import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.upstream.stdio import Lines, Pipes


@given(st.lists(st.integers(0, 900), max_size=6), st.integers(1, 700))
def test_lines_are_the_same_however_they_arrive(lengths, chunk):
    lines = [(b"abcdefg" * 200)[:length] for length in lengths]
    stream, seen = b"".join(line + b"\n" for line in lines), []
    splitter = Lines(600, seen.append, lambda *ends: seen.append(ends))
    for start in range(0, len(stream), chunk):
        splitter.data_received(stream[start : start + chunk])
    assert seen == [line if len(line) <= 600 else (line[:256], line[-256:]) for line in lines]


@pytest.mark.anyio
async def test_a_cancel_that_meets_its_answer_still_cancels():
    """Else a host that stops just as an upstream lists its tools would wait for ever."""
    pipes = Pipes("s", SimpleNamespace(scrubber=None), 1000, lambda: None)
    pipes.input = SimpleNamespace(is_closing=lambda: False, write=lambda _: None)
    asking = asyncio.create_task(pipes.send_raw_request("tools/list", None, {"timeout": 60}))
    await asyncio.sleep(0)
    pipes.output.data_received(b'{"jsonrpc": "2.0", "id": 1, "result": {}}\n')
    asking.cancel()
    await asyncio.wait([asking])
    assert asking.cancelled()
