"""What an agent may ask of the simulator.

These types become the tools' JSON Schemas and Cedar types, so every field states its unit and bounds.
Whatever depends on the robot (joint limits, reach) is checked later, by `Task.prepare`.
"""

import itertools
import math
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct, ValidationError, convert, field, to_builtins

MAX_RUNS = 1_000_000
MAX_SEED = 2**63 - 1
MAX_CELLS = 400
MAX_JOINTS = 32
MAX_JOINT_WAYPOINTS = 4000
MAX_CARTESIAN_WAYPOINTS = 32
MAX_OBSTACLES = 16
MAX_DURATION_S = 120.0
HOLD_S = 0.25
"""A run succeeds only if it stays within tolerance for this long at its end."""
SCORING = 2
"""Raise this with any change to draws, controllers or judging that alters a run, and keep the old way for
the jobs that name it. 1 judged an object from above alone, and measured no tracking error."""


class SimulationError(Exception):
    """A fault that the caller can be told about: a stable code, one line, and advice."""

    def __init__(self, code: str, message: str, hint: str = "") -> None:
        super().__init__(code, message, hint)
        self.code, self.message, self.hint = code, message, hint

    def __str__(self) -> str:
        return self.message


def invalid_model(message: str, hint: str = "") -> SimulationError:
    return SimulationError("invalid_model", " ".join(message.split()), hint)


Runs = Annotated[
    int, Meta(ge=1, le=MAX_RUNS, description="Total number of runs, spread over a sweep's cells")
]
Seed = Annotated[int, Meta(ge=0, le=MAX_SEED, description="The same seed draws the same conditions again")]

# Shared by the experiment and the sweep, so that a sweep cannot pass a bound.
_Coordinate = Annotated[float, Meta(ge=-100, le=100)]
_Tolerance = Annotated[float, Meta(gt=0, le=1)]
_Gain = Annotated[float, Meta(gt=0, le=2)]
_Damping = Annotated[float, Meta(ge=0.001, le=1)]
_Speed = Annotated[float, Meta(gt=0, le=10)]
_Payload = Annotated[float, Meta(ge=0, le=20)]
_Delay = Annotated[float, Meta(ge=0, le=0.5)]
_Offset = Annotated[float, Meta(ge=0, le=0.2)]
_Spread = Annotated[float, Meta(ge=0, le=0.9)]
_Scale = Annotated[float, Meta(ge=0.001, le=100)]
_Scatter = Annotated[float, Meta(ge=0, le=1)]
_Position = Annotated[float, Meta(ge=-100, le=100)]
_Time = Annotated[
    float, Meta(ge=0, le=MAX_DURATION_S, description="When to be there, in seconds from the start of the run")
]


class Point(Struct, kw_only=True, forbid_unknown_fields=True):
    """A place in the world's frame. The SO-101 stands at the origin, on a table at z = 0."""

    x: Annotated[_Coordinate, Meta(description="Forward, in metres")]
    y: Annotated[_Coordinate, Meta(description="To the left, in metres")]
    z: Annotated[_Coordinate, Meta(description="Up, in metres")]

    @property
    def xyz(self) -> tuple[float, float, float]:
        return self.x, self.y, self.z


class TablePoint(Struct, kw_only=True, forbid_unknown_fields=True):
    """A place on the table."""

    x: Annotated[_Coordinate, Meta(description="Forward, in metres")] = 0.22
    y: Annotated[_Coordinate, Meta(description="To the left, in metres")] = 0.0


class Size(Struct, kw_only=True, forbid_unknown_fields=True):
    """The full lengths of a box's edges."""

    x: Annotated[float, Meta(ge=0.001, le=10, description="Length, in metres")] = 0.05
    y: Annotated[float, Meta(ge=0.001, le=10, description="Width, in metres")] = 0.05
    z: Annotated[float, Meta(ge=0.001, le=10, description="Height, in metres")] = 0.05


class Obstacle(Struct, kw_only=True, forbid_unknown_fields=True):
    """A fixed box. A run that touches it fails."""

    center: Annotated[Point, Meta(description="The middle of the box")]
    size: Annotated[Size, Meta(description="Full edge lengths; 0.05 m each by default")] = field(
        default_factory=Size
    )
    yaw_rad: Annotated[float, Meta(ge=-6.3, le=6.3, description="Turn about the vertical, in radians")] = 0.0


class JointWaypoint(Struct, kw_only=True, forbid_unknown_fields=True):
    """Joint positions to command at a given time."""

    time_s: _Time
    qpos: Annotated[
        list[_Position],
        Meta(
            min_length=1,
            max_length=MAX_JOINTS,
            description="One position for each of the task's joints, in radians (metres for a slide)",
        ),
    ]


class CartesianWaypoint(Struct, kw_only=True, forbid_unknown_fields=True):
    """A place for the tip at a given time."""

    time_s: _Time
    position: Annotated[Point, Meta(description="Where the tip should be")]


class Controller(Struct, kw_only=True, forbid_unknown_fields=True):
    """Without waypoints, inverse kinematics steers to the goal. With them, the arm holds the last one."""

    gain: Annotated[
        _Gain, Meta(description="Share of the tip's error that inverse kinematics corrects every 20 ms")
    ] = 0.3
    damping: Annotated[
        _Damping, Meta(description="Least-squares damping, in metres; more is calmer near singular poses")
    ] = 0.03
    max_speed_rad_s: Annotated[
        _Speed, Meta(description="Fastest joint motion that inverse kinematics commands, in radians a second")
    ] = 2.0
    joint_waypoints: Annotated[
        list[JointWaypoint],
        Meta(
            max_length=MAX_JOINT_WAYPOINTS,
            description="Joint positions, joined by straight lines, played open loop",
        ),
    ] = field(default_factory=list)
    cartesian_waypoints: Annotated[
        list[CartesianWaypoint],
        Meta(
            max_length=MAX_CARTESIAN_WAYPOINTS,
            description="Tip positions, joined by straight lines, followed by inverse kinematics",
        ),
    ] = field(default_factory=list)
    learned: Annotated[
        Annotated[str, Meta(min_length=1, max_length=64)] | None,
        Meta(description="A learned controller's name, from tasks.discover"),
    ] = None

    def __post_init__(self) -> None:
        given = [
            f"`{name}`"
            for name in ("joint_waypoints", "cartesian_waypoints", "learned")
            if getattr(self, name)
        ]
        if len(given) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        for earlier, later in itertools.pairwise(self.times_s):
            if later <= earlier:
                raise ValueError(f"waypoint times must increase, but `time_s` {later:g} follows {earlier:g}")

    @property
    def times_s(self) -> list[float]:
        return [w.time_s for w in self.joint_waypoints] + [w.time_s for w in self.cartesian_waypoints]


class Randomization(Struct, kw_only=True, forbid_unknown_fields=True):
    """How runs differ. Each figure is the half-width of a uniform draw around the nominal value."""

    start_rad: Annotated[_Scatter, Meta(description="Each joint's start position, ± radians")] = 0.1
    mass: Annotated[_Spread, Meta(description="Mass of the links and the object, ± this fraction")] = 0.1
    friction: Annotated[_Spread, Meta(description="Joint and surface friction, ± this fraction")] = 0.2
    damping: Annotated[_Spread, Meta(description="Joint damping, ± this fraction")] = 0.2
    encoder_offset_rad: Annotated[
        _Offset, Meta(description="Each joint's calibration error, ± radians; 0.0175 is 1°")
    ] = 0.0175
    payload_kg: Annotated[_Payload, Meta(description="The payload, ± kilograms, never below zero")] = 0.0
    command_delay_s: Annotated[_Delay, Meta(description="The command delay, ± seconds, never below zero")] = (
        0.0
    )
    goal_m: Annotated[float, Meta(ge=0, le=1, description="Each coordinate of the goal, ± metres")] = 0.0
    object_start_m: Annotated[
        float, Meta(ge=0, le=0.1, description="The object's start in x and y, ± metres")
    ] = 0.01


class Experiment(Struct, kw_only=True, forbid_unknown_fields=True):
    """One question for the simulator: a task, a goal, a controller and the conditions."""

    task: Annotated[str, Meta(min_length=1, max_length=128, description="A task's id, from tasks.discover")]
    goal: Annotated[Point, Meta(description="Where the task's object should end, or else the tip")]
    name: Annotated[str, Meta(max_length=200, description="A label for people")] = ""
    tolerance_m: Annotated[
        _Tolerance,
        Meta(description="Success is staying this close to the goal for the last 0.25 s, in metres"),
    ] = 0.01
    duration_s: Annotated[
        float, Meta(ge=0.1, le=MAX_DURATION_S, description="Simulated length of one run, in seconds")
    ] = 2.0
    controller: Annotated[Controller, Meta(description="How the arm is driven")] = field(
        default_factory=Controller
    )
    obstacles: Annotated[
        list[Obstacle], Meta(max_length=MAX_OBSTACLES, description="Boxes that a run must not touch")
    ] = field(default_factory=list)
    payload_kg: Annotated[_Payload, Meta(description="A point mass carried at the tip, in kilograms")] = 0.0
    command_delay_s: Annotated[
        _Delay, Meta(description="Time from a command to the servos receiving it, in seconds")
    ] = 0.0
    object_start: Annotated[
        TablePoint,
        Meta(description="Where the task's object starts; if left at (0.22, 0), where its model has it"),
    ] = field(default_factory=TablePoint)
    randomization: Annotated[Randomization, Meta(description="How runs differ from each other")] = field(
        default_factory=Randomization
    )
    start_qpos: Annotated[
        list[_Position],
        Meta(max_length=MAX_JOINTS, description="Where the joints start, in place of the task's start"),
    ] = field(default_factory=list)


def _axis(description: str) -> Meta:
    return Meta(max_length=MAX_CELLS, description=description)


class Sweep(Struct, kw_only=True, forbid_unknown_fields=True):
    """A grid of at most 400 cells: every combination of the listed values, in place of the experiment's.

    Run i belongs to cell i modulo the number of cells.
    """

    goal_x: Annotated[list[_Coordinate], _axis("Values of goal.x, in metres")] = field(default_factory=list)
    goal_y: Annotated[list[_Coordinate], _axis("Values of goal.y, in metres")] = field(default_factory=list)
    goal_z: Annotated[list[_Coordinate], _axis("Values of goal.z, in metres")] = field(default_factory=list)
    tolerance_m: Annotated[list[_Tolerance], _axis("Tolerances, in metres")] = field(default_factory=list)
    gain: Annotated[list[_Gain], _axis("Values of controller.gain")] = field(default_factory=list)
    damping: Annotated[list[_Damping], _axis("Values of controller.damping, in metres")] = field(
        default_factory=list
    )
    max_speed_rad_s: Annotated[list[_Speed], _axis("Values of controller.max_speed_rad_s")] = field(
        default_factory=list
    )
    payload_kg: Annotated[list[_Payload], _axis("Payloads, in kilograms")] = field(default_factory=list)
    command_delay_s: Annotated[list[_Delay], _axis("Command delays, in seconds")] = field(
        default_factory=list
    )
    encoder_offset_rad: Annotated[
        list[_Offset], _axis("Values of randomization.encoder_offset_rad, ± radians")
    ] = field(default_factory=list)
    start_rad: Annotated[list[_Scatter], _axis("Values of randomization.start_rad, ± radians")] = field(
        default_factory=list
    )
    object_x: Annotated[list[_Coordinate], _axis("Values of object_start.x, in metres")] = field(
        default_factory=list
    )
    object_y: Annotated[list[_Coordinate], _axis("Values of object_start.y, in metres")] = field(
        default_factory=list
    )
    mass_scale: Annotated[list[_Scale], _axis("Factors on every mass")] = field(default_factory=list)
    friction_scale: Annotated[list[_Scale], _axis("Factors on joint and surface friction")] = field(
        default_factory=list
    )
    damping_scale: Annotated[list[_Scale], _axis("Factors on joint damping")] = field(default_factory=list)
    servo_gain_scale: Annotated[list[_Scale], _axis("Factors on the servos' kp")] = field(
        default_factory=list
    )

    @property
    def axes(self) -> dict[str, list[float]]:
        return {name: values for name in self.__struct_fields__ if (values := getattr(self, name))}

    @property
    def cell_count(self) -> int:
        return math.prod(len(values) for values in self.axes.values())


SWEPT_FIELDS = {
    **{f"goal_{axis}": f"goal.{axis}" for axis in "xyz"},
    **{f"object_{axis}": f"object_start.{axis}" for axis in "xy"},
    **{name: f"controller.{name}" for name in ("gain", "damping", "max_speed_rad_s")},
    **{name: f"randomization.{name}" for name in ("encoder_offset_rad", "start_rad")},
}
"""The field of an experiment that an axis of a sweep stands in for, where their names differ."""


class Job(Struct, forbid_unknown_fields=True):
    """All that decides a batch's results. The record keeps it, as JSON, for replay."""

    experiment: Experiment
    runs: Runs
    seed: Seed
    model_digest: str
    sweep: Sweep | None = None
    scoring: int = 1
    """Jobs of 0.1.0 name none. A new job names `SCORING`."""
    controller_digest: str | None = None

    @property
    def simulated_seconds(self) -> int:
        # In decimal, so that 30 runs of 0.1 s are 3 seconds and not 4.
        return math.ceil(Decimal(repr(self.experiment.duration_s)) * self.runs)

    @property
    def axes(self) -> dict[str, list[float]]:
        return self.sweep.axes if self.sweep else {}

    def plain(self) -> "Job":
        """This job as the record gives it back: validated, and without a subclass's fields."""
        fields = to_builtins(self)
        fields["experiment"] = {name: fields["experiment"][name] for name in Experiment.__struct_fields__}
        try:
            return convert(fields, Job)
        except ValidationError as error:
            raise SimulationError("invalid_experiment", str(error)) from None

    def cells(self) -> list[dict[str, float]]:
        """The swept values of each cell, the last axis varying fastest. Without a sweep, one empty cell."""
        axes = self.axes
        return [dict(zip(axes, map(float, row), strict=True)) for row in itertools.product(*axes.values())]


class JointInfo(Struct, kw_only=True, forbid_unknown_fields=True):
    """A joint that the controller drives. Limits are null where it has none."""

    name: str
    low: float | None
    high: float | None
    start: float


class TaskInfo(Struct, kw_only=True, forbid_unknown_fields=True):
    """What an agent needs to know to write an experiment for a task."""

    id: str
    kind: Literal["reach", "push", "pick-place"]
    description: str
    model_digest: str
    joints: list[JointInfo]
    start_tip: Annotated[Point, Meta(description="Where the tip is at the nominal start")]
    example_goal: Annotated[Point, Meta(description="A goal that prepares")]
    example_duration_s: Annotated[float, Meta(description="Enough time for the default controller")]
    controllers: Annotated[list[str], Meta(description="Names for `controller.learned`")] = []
