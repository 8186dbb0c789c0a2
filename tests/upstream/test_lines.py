from hypothesis import given
from hypothesis import strategies as st

from broker.upstream.stdio import Lines


@given(st.lists(st.integers(0, 900), max_size=6), st.integers(1, 700))
def test_lines_are_the_same_however_they_arrive(lengths, chunk):
    lines = [(b"abcdefg" * 200)[:length] for length in lengths]
    stream, seen = b"".join(line + b"\n" for line in lines), []
    splitter = Lines(600, seen.append, lambda *ends: seen.append(ends))
    for start in range(0, len(stream), chunk):
        splitter.data_received(stream[start : start + chunk])
    assert seen == [line if len(line) <= 600 else (line[:256], line[-256:]) for line in lines]
