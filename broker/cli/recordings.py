"""`broker simulation import`."""

import json
from pathlib import Path
from typing import get_args

import click
import msgspec

from broker.cli.common import note, root_option
from broker.domain.errors import SetupError, invalid, nearest, quoted
from broker.simulation import recordings
from broker.simulation.episodes import read_episode
from broker.simulation.experiment import Experiment, Point, SimulationError
from broker.simulation.tasks import PICK_PLACE, Task, builtin_tasks
from broker.workspace import Workspace


def find_task(workspace: Workspace, name: str) -> Task:
    if name != PICK_PLACE and (task := builtin_tasks().get(name)):  # That name may be the owner's.
        return task
    from broker.host.catalog import load_tasks

    if name not in (tasks := load_tasks(workspace)):
        raise SetupError("unknown_task", f"the workspace has no task {quoted(name)}", nearest(name, tasks))
    return tasks[name]


@click.command("import")
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.option("--task", "task_id", default="so101-reach", show_default=True, help="The task to play it in.")
@click.option("--episode", type=click.IntRange(min=0), help="Needed if it has several.")
@click.option("--units", type=click.Choice(get_args(recordings.Units)), help="Needed unless only one fits.")
@click.option(
    "--joints", metavar="A,B,…", default="", help="Its columns for the task's joints, in their order."
)
@click.option("--feature", default="action", show_default=True, help="In Parquet: the column of joint lists.")
@click.option(
    "--fps", type=click.FloatRange(0.01, 10_000), help="Frames a second, in place of its own times."
)
@click.option(
    "--start", type=click.FloatRange(min=0), default=0.0, help="Leave out what comes before, in seconds."
)
@click.option("--end", type=click.FloatRange(min=0), default=float("inf"), help="Leave out what comes after.")
@click.option("--clip", is_flag=True, help="Keep each joint within the model's range.")
@click.option("--goal", type=(float, float, float), metavar="X Y Z", help="Default: where the tip ends.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, allow_dash=True), default="-", help="Default: print it."
)
@root_option
def import_recording(
    source: Path,
    task_id: str,
    episode: int | None,
    units: recordings.Units | None,
    joints: str,
    feature: str,
    fps: float | None,
    start: float,
    end: float,
    clip: bool,
    goal: tuple[float, float, float] | None,
    output: str,
    workspace: Workspace,
) -> None:
    """Turn an episode of a LeRobot data set, a Parquet file or a CSV into an experiment with waypoints."""
    task = find_task(workspace, task_id)
    try:
        columns = read_episode(source, episode, feature)
        names = recordings.joint_columns(
            columns, task.arm, [name.strip() for name in joints.split(",") if name.strip()]
        )
        qpos, units = recordings.positions_of(columns, names, task.arm, units)
        qpos, times = recordings.within_limits(qpos, task.arm, clip), recordings.times_of(columns, fps)
        name = source.absolute().name + ("" if episode is None else f", episode {episode}")
        part, point = (
            (start <= times) & (times <= end),
            Point(x=goal[0], y=goal[1], z=goal[2]) if goal else None,
        )
        experiment = recordings.experiment_for(task, name, times[part], qpos[part], point)
        task.prepare(msgspec.convert(experiment, Experiment))
    except SimulationError as error:
        hint = "give another --goal" if error.code == "unreachable_goal" else error.hint
        raise SetupError(error.code, error.message, hint) from None
    except msgspec.ValidationError as error:
        raise invalid(str(error)) from None
    with click.open_file(output, "w") as file:
        click.echo(json.dumps(experiment), file)
    note(f"{part.sum():,} waypoints, read in {units} from {', '.join(names)}")
