"""A robot as plain data. It carries its own files, so no worker reads a model that changed since loading."""

import hashlib
import os
from pathlib import Path

import msgspec


class Robot(msgspec.Struct, frozen=True, kw_only=True):
    main: str
    files: dict[str, bytes]
    """The MJCF and all that it includes, by path from the MJCF's folder."""
    tip_site: str
    joints: tuple[str, ...]
    steered: tuple[str, ...]
    """The joints that inverse kinematics moves."""
    start: tuple[float, ...] | None
    """None for the model's first keyframe, or else its reference pose."""
    pushed_body: str | None = None
    digest: str = ""

    def __hash__(self) -> int:
        return hash(self.digest)

    def sealed(self) -> "Robot":
        """This robot with its digest, which depends on neither MuJoCo's version nor the files' place."""
        hashes = {name: hashlib.sha256(data).digest() for name, data in self.files.items()}
        main = hashes.pop(self.main)
        described = (main, hashes, self.tip_site, self.joints, self.steered, self.start, self.pushed_body)
        digest = hashlib.sha256(msgspec.json.encode(described, order="sorted")).hexdigest()
        return msgspec.structs.replace(self, digest=digest)


def read_files(main: Path, others: list[str]) -> dict[str, bytes]:
    return {os.path.relpath(path, main.parent): Path(path).read_bytes() for path in [str(main), *others]}
