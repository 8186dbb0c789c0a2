"""A model or a learned controller as one line of JSON, which is how the record keeps it."""

import hashlib
from pathlib import Path

import msgspec

from broker.simulation.experiment import SimulationError
from broker.simulation.folder import make_private, replacing
from broker.simulation.robot import Network, Robot


def decode(document: bytes | str) -> Robot | Network:
    """Its digest is worked out anew, so a changed document is never taken for the one that was asked for."""
    try:
        found: Robot | Network = msgspec.json.decode(document, type=Robot | Network)
        if isinstance(found, Robot):
            return found.sealed()
    except (msgspec.DecodeError, KeyError) as error:
        raise SimulationError("invalid_model", f"a kept model cannot be read: {error}") from None
    return msgspec.structs.replace(found, digest=hashlib.sha256(found.onnx).hexdigest())


def path_of(folder: Path, digest: str) -> Path:
    return folder / f"{digest}.json"


def keep(folder: Path, *used: Robot | Network | None) -> None:
    make_private(folder)
    for each in used:
        if each and not (path := path_of(folder, each.digest)).exists():
            with replacing(path) as file:
                file.write(msgspec.json.encode(each) + b"\n")
