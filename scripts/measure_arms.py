"""Writes what MuJoCo makes of the shipped robots beside their models. Run it after changing one."""

import msgspec

from broker.simulation.tasks import MODELS, builtin_tasks

if __name__ == "__main__":
    for task in builtin_tasks().values():
        measured = msgspec.json.format(msgspec.json.encode(task.scene.arm))
        (MODELS / f"{task.id}.json").write_bytes(measured + b"\n")
