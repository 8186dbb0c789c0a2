"""What the simulator answers. A figure that does not exist is null, never NaN."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

RUNS_JSONL = "runs.jsonl"
RUNS_CSV = "runs.csv"
TRAJECTORIES_CSV = "trajectories.csv"

Failure = Literal["missed", "not_released", "dropped", "not_grasped", "contact", "invalid_action", "unstable"]
"""From the mildest to the gravest."""


class Run(Struct, kw_only=True, omit_defaults=True):
    """One line of runs.jsonl. A run that broke off has its drawn parameters, and null for every measurement.

    A new field needs a default, which leaves it out, so that older runs keep their bytes.
    """

    run_index: int
    cell: int
    success: bool
    failure: Failure | None
    final_error_m: float | None
    time_to_reach_s: float | None
    first_contact_s: float | None
    peak_torque_nm: float | None
    hold_torque_nm: float | None
    saturation_fraction: float | None
    final_qpos: list[float] | None
    final_tip: list[float] | None
    final_object: list[float] | None
    goal: list[float]
    start_qpos: list[float]
    mass_scale: float
    friction_scale: float
    damping_scale: float
    encoder_offset_rad: list[float]
    payload_kg: float
    command_delay_s: float
    object_start: list[float] | None
    swept: dict[str, float]
    tracking_error_rad: list[float] | None = None


class Interval(Struct):
    """A 95% confidence interval."""

    low: float
    high: float


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float
    max: float


class Failures(Struct):
    """Failed runs, each under its gravest reason."""

    missed: int = 0
    contact: int = 0
    unstable: int = 0
    not_grasped: int = 0
    dropped: int = 0
    not_released: int = 0
    invalid_action: int = 0


class Cell(Struct, kw_only=True):
    """The results for one combination of swept values."""

    cell: int
    swept: dict[str, float]
    runs: int
    successes: int
    success_rate: float | None
    success_interval: Interval | None
    median_error_m: float | None
    failures: Failures


class WorstRun(Struct, kw_only=True):
    run_index: int
    failure: Failure | None
    final_error_m: float | None


class File(Struct):
    """An artifact in the operation's folder."""

    name: str
    sha256: str
    bytes: int


class Environment(Struct):
    """Where runs were computed. Elsewhere, the same job may give another digest."""

    versions: dict[str, str]
    platform: str

    def differences(self, other: "Environment") -> list[tuple[str, str, str]]:
        """What differs, with its value here and in the other."""
        mine, theirs = ({**side.versions, "platform": side.platform} for side in (self, other))
        return [
            (name, value, theirs.get(name, "none"))
            for name, value in mine.items()
            if theirs.get(name) != value
        ]


class Evidence(Struct, kw_only=True):
    """Whether the arm did the task, and all that is needed to check the answer."""

    task: str
    runs: Annotated[int, Meta(description="Runs that finished; fewer than requested after a cancel")]
    requested_runs: int
    successes: int
    success_rate: float | None
    success_interval: Annotated[Interval | None, Meta(description="95% Wilson interval")]
    failures: Failures
    final_error_m: Percentiles | None
    time_to_reach_s: Annotated[Percentiles | None, Meta(description="Over the successful runs")]
    peak_torque_nm: Annotated[Percentiles | None, Meta(description="A run's largest torque at any joint")]
    hold_torque_nm: Annotated[
        Percentiles | None, Meta(description="Mean torque of the hardest-working joint in the last 0.25 s")
    ]
    saturation_fraction: Annotated[
        Percentiles | None, Meta(description="Share of a run in which some servo was at its torque limit")
    ]
    cells: Annotated[list[Cell], Meta(description="One for each cell of a sweep")]
    worst: Annotated[list[WorstRun], Meta(description="Failures first, then by final error")]
    trajectory_runs: Annotated[list[int], Meta(description="The runs in trajectories.csv")]
    digest: Annotated[str, Meta(description="SHA-256 of the runs, one JSON line each")]
    seed: int
    model_digest: str
    versions: dict[str, str]
    platform: str
    files: list[File]
    tracking_error_rad: Annotated[
        Percentiles | None, Meta(description="RMS distance from the joint waypoints, at a run's worst joint")
    ] = None
    controller_digest: Annotated[str | None, Meta(description="SHA-256 of the learned controller")] = None


class Difference(Struct, kw_only=True):
    """A measurement's means over the pairs in which both runs have it, and b minus a."""

    pairs: int
    mean_a: float
    mean_b: float
    difference: float
    interval: Interval | None


class Comparison(Struct, kw_only=True):
    """Two results, run for run under the same draws. Differences are b minus a."""

    seed: int
    pairs: Annotated[int, Meta(description="Run indexes that finished in both")]
    both_succeeded: int
    only_a_succeeded: int
    only_b_succeeded: int
    both_failed: int
    success_rate_a: float
    success_rate_b: float
    success_difference: float
    success_interval: Annotated[Interval, Meta(description="95% Bonett-Price interval of the difference")]
    p_value: Annotated[float, Meta(description="Exact two-sided McNemar test")]
    better: Annotated[Literal["a", "b"] | None, Meta(description="Which succeeds more often, if p < 0.05")]
    final_error_m: Difference | None
    time_to_reach_s: Difference | None
    peak_torque_nm: Difference | None
