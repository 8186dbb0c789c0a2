"""Tools with an effect outside the broker that a test can count: a line in a file, which outlives a kill."""

import asyncio
from collections import Counter
from pathlib import Path

from msgspec import Struct

from broker.gate.tool import define


class Send(Struct, forbid_unknown_fields=True):
    key: str
    amount: float = 0
    delay_ms: int = 0
    held: bool = False
    """The answer waits for `World.answer`."""


class Sent(Struct):
    key: str


class World:
    def __init__(self, folder):
        self.folder = folder
        self._effects, self._answers = Path(folder, "effects"), Path(folder, "answers")
        self._effects.touch()
        self._answers.mkdir(exist_ok=True)

    @property
    def effects(self):
        return Counter(self._effects.read_text().split())

    def answer(self, key):
        (self._answers / key).touch()

    @property
    def tools(self):
        common = {"writes": True, "discloses": True, "work": self._send}
        return [
            define("world.send", "Act at once.", Send, Sent, **common),
            define("world.risk", "Act once approved.", Send, Sent, band="elevated", **common),
        ]

    async def _send(self, work, arguments):
        with self._effects.open("a") as file:
            file.write(f"{arguments.key}\n")
        await asyncio.sleep(arguments.delay_ms / 1000)
        while arguments.held and not (self._answers / arguments.key).exists():
            await asyncio.sleep(0.002)
        return Sent(arguments.key)
