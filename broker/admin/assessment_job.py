"""Has proposed rules assessed by the process of assessing.py."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import suppress
from subprocess import PIPE
from tempfile import TemporaryDirectory

from msgspec import Struct, json

from broker.domain.proposals import Assessment
from broker.domain.tools import Catalog

log = logging.getLogger(__name__)

LONGEST_S = 600


class Job(Struct):
    root: str
    catalog: Catalog
    document: str
    """The set in force."""
    before: dict[str, str]
    after: dict[str, str]


async def assessed(job: Job) -> Assessment:
    """Whatever goes wrong is a fault of the proposal, so that nothing unassessed is approved."""
    try:
        with TemporaryDirectory(prefix="broker-proposal-") as scratch:
            process = await asyncio.create_subprocess_exec(
                # `-P`, so that it imports nothing from the working folder.
                *(sys.executable, "-P", "-m", "broker.admin.assessing"),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env=os.environ | {"TMPDIR": scratch},
                start_new_session=True,
            )
            try:
                output, errors = await process.communicate(json.encode(job))
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # With its solver.
                    await process.wait()
    except OSError as error:
        return Assessment(faults=[f"the host could not assess it: {error.strerror}"])
    if process.returncode == 0:
        return json.decode(output, type=Assessment)
    if process.returncode == -signal.SIGALRM:
        return Assessment(faults=[f"the host could not assess it in {LONGEST_S} s"])
    log.error("a proposal could not be assessed: %s", errors.decode(errors="replace")[-2000:])
    return Assessment(faults=["the host could not assess it, and its log says why"])
