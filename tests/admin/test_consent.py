from types import SimpleNamespace

import pytest

from broker.admin.consent import disclosure, size_in_words, time_in_words
from broker.domain.grants import Limits

FILES = SimpleNamespace(domain="files", discloses=True)
TASKS = SimpleNamespace(domain="tasks", discloses=False)


def test_sizes_and_times_read_as_people_say_them():
    assert [*map(size_in_words, (1023, 1536, 1 << 20))] == ["1023 bytes", "1.5 KiB", "1 MiB"]
    assert [*map(time_in_words, (-5, 90, 28799, 86460))] == ["0s", "1m 30s", "7h 59m", "1d"]


def test_consent_says_what_is_sent_and_where_it_may_go():
    said = " ".join(disclosure([FILES, TASKS], True, Limits(1, 2048)))
    assert "Up to 2 KiB will be sent to this client: whatever the tools of `files` return." in said
    assert "model provider" in said


@pytest.mark.parametrize(
    ("tool", "transmission", "size"), [(TASKS, True, 9), (FILES, False, 9), (FILES, True, 0)]
)
def test_consent_says_when_nothing_is_sent(tool, transmission, size):
    assert disclosure([tool], transmission, Limits(1, size))[0].startswith("No records")
