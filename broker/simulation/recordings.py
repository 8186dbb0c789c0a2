"""From a recorded episode to an experiment that plays it. What the recording leaves open is asked for."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from broker.simulation.arm import Arm, limits_of
from broker.simulation.episodes import Columns, unreadable
from broker.simulation.experiment import MAX_DURATION_S, MAX_JOINT_WAYPOINTS, Point
from broker.simulation.kinematics import Array, Chain
from broker.simulation.tasks import Task

Units = Literal["radians", "degrees", "lerobot-degrees", "lerobot-percent"]
"""LeRobot gives a gripper from 0 to 100, and other joints from the middle of their range: in degrees, or
from -100 to 100. A data set does not say which."""

_TIMES = ("timestamp", "time_s", "time", "t")
_SUFFIX = re.compile(r"\.pos$|[ _]?[(\[]?(?<![a-z])(deg|rad)(?:rees|ians)?[)\]]?$")
_PLAUSIBLE = 0.25
"""A real joint may pass its model's range by this share of it, before the units are ruled out."""
_SETTLE_S = 0.5


def times_of(columns: Columns, fps: float | None) -> Array:
    """In seconds from the first frame."""
    if fps:
        return np.arange(len(next(iter(columns.values())))) / fps
    found = [name for wanted in _TIMES for name in columns if _words(name) == wanted]
    if not found:
        raise unreadable(f"it has none of the columns {', '.join(_TIMES)}", "give --fps")
    times = _numbers(columns, found[0])
    if (back := np.flatnonzero(np.diff(times) < 1e-5)).size:
        raise unreadable(f"`{found[0]}` does not increase at frame {back[0] + 1}", "mend it, or give --fps")
    return np.asarray(times - times[0])


def joint_columns(columns: Columns, arm: Arm, given: Sequence[str]) -> list[str]:
    """The column of each of the task's joints."""
    joints = [joint.name for joint in arm.joints]
    hint = (
        f"give --joints with the columns of {', '.join(joints)}, in that order; it has: {', '.join(columns)}"
    )
    if given:
        if absent := [name for name in given if name not in columns]:
            raise unreadable(f"it has no column `{absent[0]}`", hint)
        if not len(given) == len(set(given)) == len(joints):
            raise unreadable(f"--joints must name {len(joints)} different columns", hint)
        return list(given)
    stems = {name: _words(_SUFFIX.sub("", name.lower())) for name in columns}
    found = [[name for name in columns if stems[name] == _words(joint)] for joint in joints]
    for joint, names in zip(joints, found, strict=True):
        if len(names) != 1:
            raise unreadable(
                f"its joint order is ambiguous: {len(names) or 'no'} columns are named `{joint}`", hint
            )
    return [name for (name,) in found]


def positions_of(columns: Columns, names: list[str], arm: Arm, units: Units | None) -> tuple[Array, Units]:
    """As (frames, joints), with the units that they were read in."""
    values = np.column_stack([_numbers(columns, name) for name in names])
    suffixes = {found and found[1] for found in (_SUFFIX.search(name.lower()) for name in names)}
    if suffixes >= {"deg", "rad"}:
        raise unreadable("some of its joints are named in degrees, and some in radians", "convert one kind")
    units = units or ("degrees" if suffixes == {"deg"} else "radians" if suffixes == {"rad"} else None)
    if units is None:
        possible = [each for each in get_args(Units) if _is_plausible(values, arm, each)]
        if len(possible) != 1:
            problem = "are ambiguous" if possible else "are unknown: none puts the joints within their ranges"
            raise unreadable(
                f"its units {problem}", f"give --units, one of: {', '.join(possible or get_args(Units))}"
            )
        units = possible[0]
    if not np.isfinite(qpos := _in_radians(values, arm, units)).all():
        raise unreadable(f"`{units}` needs a range for every joint of the task")
    return qpos.round(6), units


def within_limits(qpos: Array, arm: Arm, clip: bool) -> Array:
    clipped: Array = np.clip(qpos, *_limits(arm))
    frame, joint = np.unravel_index(abs(qpos - clipped).argmax(), qpos.shape)
    if (beyond := abs(qpos - clipped)[frame, joint]) > 1e-4 and not clip:
        raise unreadable(
            f"`{arm.joints[joint].name}` passes its range by up to {beyond:.3f}, at frame {frame}",
            "check --units and --joints, or give --clip to keep every joint within its range",
        )
    return clipped


def experiment_for(task: Task, name: str, times: Array, qpos: Array, goal: Point | None) -> dict[str, Any]:
    """The arguments of `experiments.save`. The arm starts at the first frame."""
    if not 0 < len(times) <= MAX_JOINT_WAYPOINTS or times[-1] - times[0] > MAX_DURATION_S:
        raise unreadable(
            f"it has {len(times):,} frames in {np.ptp(times) if len(times) else 0:g} s,"
            f" and a run takes 1 to {MAX_JOINT_WAYPOINTS:,} in {MAX_DURATION_S:g} s",
            "choose a part with --start and --end; if its times are not seconds, give --fps",
        )
    if goal is None and task.arm.object:
        raise unreadable("a recording does not say where the object should end", "give --goal X Y Z")
    end = goal.xyz if goal else _tip_at(task.arm, qpos[-1])
    seconds, poses = (times - times[0]).round(6).tolist(), qpos.tolist()
    return {
        "task": task.id,
        "name": name[:200],
        "goal": dict(zip("xyz", end, strict=True)),
        "duration_s": min(math.ceil(10 * (seconds[-1] + _SETTLE_S)) / 10, MAX_DURATION_S),
        "start_qpos": poses[0],
        "randomization": {"start_rad": 0},
        "controller": {
            "joint_waypoints": [{"time_s": s, "qpos": q} for s, q in zip(seconds, poses, strict=True)]
        },
    }


def _tip_at(arm: Arm, qpos: Array) -> list[float]:
    """A real arm at rest may put the model's tip a little into the table. It is lifted out."""
    tip = Chain(arm).locate(qpos[:, None])[0][:, 0]
    for plane in arm.ground:
        tip += np.array(plane.normal) * max(0.0, 0.001 - float((tip - plane.origin) @ plane.normal))
    return list(tip.round(4).tolist())


def _words(name: str) -> str:
    """`Time (s)` is `time_s`."""
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def _numbers(columns: Columns, name: str) -> Array:
    numbers = []
    for frame, value in enumerate(columns[name]):
        try:
            numbers.append(float(value))
        except (TypeError, ValueError):
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]):
            raise unreadable(f"`{name}` is `{str(value)[:40]}` at frame {frame}, which is not a number")
    return np.array(numbers)


def _limits(arm: Arm) -> Array:
    return np.array([limits_of(joint) for joint in arm.joints]).T


def _in_radians(values: Array, arm: Arm, units: Units) -> Array:
    if units == "radians":
        return values
    slides = [
        any(link.slides and link.joint == joint for link in arm.links) for joint in range(len(arm.joints))
    ]
    turned: Array = np.where(slides, values, np.radians(values))
    if units == "degrees":
        return turned
    low, high = np.where(np.isfinite(limits := _limits(arm)), limits, np.nan)
    from_middle = turned if units == "lerobot-degrees" else values / 200 * (high - low)
    gripper = [joint.name == "gripper" for joint in arm.joints]
    qpos: Array = np.where(gripper, low + values / 100 * (high - low), (low + high) / 2 + from_middle)
    return qpos


def _is_plausible(values: Array, arm: Arm, units: Units) -> bool:
    if units == "lerobot-percent" and abs(values).max() > 100.001:
        return False
    (low, high), qpos = _limits(arm), _in_radians(values, arm, units)
    return bool((abs(qpos - np.clip(qpos, low, high)) <= _PLAUSIBLE * (high - low)).all())
