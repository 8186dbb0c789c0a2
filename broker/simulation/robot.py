"""Robots and learned controllers as plain data. They carry their files, so no worker reads a changed one."""

import hashlib
import os
from pathlib import Path

import msgspec


class Robot(msgspec.Struct, frozen=True, kw_only=True, tag="model"):
    main: str
    files: dict[str, bytes]
    """The MJCF and all that it includes, by path from the MJCF's folder."""
    tip_site: str
    joints: tuple[str, ...]
    steered: tuple[str, ...]
    """The joints that inverse kinematics moves."""
    start: tuple[float, ...] | None
    """None for the model's first keyframe, or else its reference pose."""
    object_body: str | None = None
    """What must end at the goal, in place of the tip."""
    released: bool = False
    """The object must also be let go of."""
    picks: bool = False
    """The default controller grasps the object, as only the SO-101's can."""
    digest: str = ""

    def __hash__(self) -> int:
        return hash(self.digest)

    def sealed(self) -> "Robot":
        """This robot with its digest, which depends on neither MuJoCo's version nor the files' place."""
        hashes = {name: hashlib.sha256(data).digest() for name, data in self.files.items()}
        main = hashes.pop(self.main)
        described = (main, hashes, self.tip_site, self.joints, self.steered, self.start, self.object_body)
        # These are left out where they are unused, so that older digests hold.
        added = [name for name in ("released", "picks") if getattr(self, name)]
        digest = hashlib.sha256(msgspec.json.encode([*described, *added], order="sorted")).hexdigest()
        return msgspec.structs.replace(self, digest=digest)

    @property
    def observation(self) -> dict[str, int]:
        """What a learned controller is given for each run, in order, with the count of numbers in each."""
        parts = dict.fromkeys(("qpos", "qvel", "command"), len(self.joints)) | {
            "tip": 3,
            "goal": 3,
            "time_s": 1,
        }
        return parts | ({"object": 3, "object_quat": 4} if self.object_body else {})


class Network(msgspec.Struct, frozen=True, kw_only=True, tag="controller"):
    """A learned controller, with the numbers that it takes and gives for each run."""

    onnx: bytes
    digest: str
    inputs: int
    outputs: int

    def __hash__(self) -> int:
        return hash(self.digest)

    def fits(self, robot: Robot) -> bool:
        return (self.inputs, self.outputs) == (sum(robot.observation.values()), len(robot.joints))


def read_files(main: Path, others: list[str]) -> dict[str, bytes]:
    return {os.path.relpath(path, main.parent): Path(path).read_bytes() for path in [str(main), *others]}
