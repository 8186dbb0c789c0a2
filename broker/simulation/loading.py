"""Reads an owner's robot. This needs MuJoCo, so a host has a worker do it."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import mujoco
from msgspec.structs import replace

from broker.simulation.arm import Arm
from broker.simulation.experiment import SimulationError, invalid_model
from broker.simulation.robot import Robot, read_files
from broker.simulation.scene import Scene


def load(_checkpoint: Callable[[], None], mjcf: Path, robot: Robot, pin: str | None) -> tuple[Robot, Arm]:
    """The robot with the files of its MJCF, sealed; and its arm."""
    robot = replace(robot, files=_model_files(mjcf)).sealed()
    if pin is not None:
        _check_pin(robot, pin.lower())
    return robot, Scene(robot).arm


def _model_files(mjcf: Path) -> dict[str, bytes]:
    try:
        read_files(mjcf, [])
        return read_files(mjcf, mujoco.mju_getXMLDependencies(str(mjcf)))
    except OSError as error:
        raise invalid_model(f"cannot read `{error.filename}`: {error.strerror}") from None
    except (mujoco.FatalError, ValueError) as error:
        raise invalid_model(f"MuJoCo cannot load `{mjcf.name}`: {error}") from None


def _check_pin(robot: Robot, pin: str) -> None:
    alone = len(robot.files) == 1 and pin == hashlib.sha256(robot.files[robot.main]).hexdigest()
    if pin != robot.digest and not alone:
        raise SimulationError(
            "model_changed",
            f"`sha256` is {pin}, but the model's digest is {robot.digest}",
            f"restore `{robot.main}` and the files it uses, or pin the new digest if you meant the change",
        )
