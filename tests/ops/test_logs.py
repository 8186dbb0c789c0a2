"""The log is set up for a whole process, so one is run for all these tests."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, logging, threading, warnings
from broker.domain.tokens import new_token
from broker.ops import logs

logs.configure_logging()
logs.set_level("debug")
private, ours = "-".join(["a", "private", "argument"]), logging.getLogger("broker.test")

def tool():
    try:
        open("/nonexistent/" + private)
    except OSError as error:
        raise ExceptionGroup(private, [KeyError(private)]) from error

def fail():
    raise ValueError(private)

class Leaky:
    def __del__(self):
        fail()

async def forgotten():
    asyncio.get_running_loop().call_soon(int, private)
    await asyncio.sleep(0)

try:
    tool()
except Exception:
    ours.exception("a tool failed")
ours.info("two\\nlines \\x1b[31m \\udc80 and %s", new_token())
ours.info("too few blanks", private)
logging.getLogger("httpx2").info("HTTP Request: %s", private)
logging.getLogger("mcp.server").debug(f"received {private}")
logging.getLogger("mcp.shared").warning(f"invalid message {private}")
logging.getLogger("mcp.client").warning(ValueError(private))
for number in range(6):
    logs._REPEAT_AFTER_S = 60 if number < 5 else 0
    logging.getLogger("uvicorn.error").warning("Invalid request %s", private)
warnings.warn(private, RuntimeWarning)
thread = threading.Thread(target=fail)
thread.start()
thread.join()
Leaky()
asyncio.run(forgotten())
fail()
"""


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    program = tmp_path_factory.mktemp("logs") / "program.py"
    program.write_text(PROGRAM)
    return subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=60).stderr


def lines(log, **wanted):
    return [line for line in map(json.loads, log.splitlines()) if wanted.items() <= line.items()]


def test_every_line_is_json_with_no_argument_token_or_control_character(log):
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines(log))
    assert "a-private-argument" not in log
    assert log.replace("\n", "").isprintable()
    assert lines(log, message="two\nlines \x1b[31m \udc80 and brk_(left out)")


def test_an_exception_shows_its_type_place_and_causes(log):
    [line] = lines(log, message="a tool failed")
    group, member, cause = line["exceptions"]
    assert (group["type"], member["type"], cause["type"]) == (
        "ExceptionGroup",
        "KeyError",
        "FileNotFoundError",
    )
    assert cause["code"] == "No such file or directory"
    assert "in tool: raise ExceptionGroup(" in group["stack"][-1]


def test_a_library_gives_only_warnings_and_only_the_text_of_its_source(log):
    assert lines(log, logger="httpx2") == lines(log, logger="mcp.server") == []
    [formatted] = lines(log, logger="mcp.shared")
    assert "left out" in formatted["message"]
    assert "program.py:" in formatted["source"]


def test_a_librarys_repeats_are_counted_and_not_written(log):
    repeated = lines(log, logger="uvicorn.error", message="Invalid request %s")
    assert [line.get("repeats") for line in repeated] == [None, 4]


@pytest.mark.parametrize(
    "wanted",
    [
        {"message": "a thread failed"},
        {"message": "a finalizer failed"},
        {"message": "the host failed"},
        {"logger": "asyncio"},
    ],
)
def test_what_python_would_print_itself_is_logged(log, wanted):
    [line] = lines(log, **wanted)
    assert line["exceptions"][0]["type"] == "ValueError"
    assert "RuntimeWarning at" in log
