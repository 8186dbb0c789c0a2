"""A run as a film. This runs in a worker that was started with a renderer."""

import copy
import io
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, Literal

import mujoco
import numpy as np
from PIL import Image, ImageDraw

from broker.simulation.chunks import scene_for
from broker.simulation.experiment import Job, SimulationError
from broker.simulation.physics import simulate
from broker.simulation.renderers import ADVICE
from broker.simulation.robot import Network, Robot
from broker.simulation.scene import Scene
from broker.simulation.scoring import Outcome

Format = Literal["gif", "mp4"]

_WIDTH, _HEIGHT, _FRAME_S = 480, 360, 0.04
_MOST_GIF_FRAMES = 300
"""A GIF is made in memory, so a long run gets fewer frames a second."""
_UNPAINTED = (0.5, 0.5, 0.5, 1)
_ARM, _FIXED, _GROUND = (0.95, 0.78, 0.2, 1), (0.6, 0.45, 0.35, 1), (0.8, 0.82, 0.85, 1)
_OBJECT, _GOAL = (0.15, 0.4, 0.9, 1), (0.9, 0.1, 0.2, 0.6)


def film(
    checkpoint: Callable[[], None],
    robot: Robot,
    network: Network | None,
    job: Job,
    index: int,
    format: Format,
) -> bytes:
    scene = scene_for(robot, job)
    outcome = simulate(scene, job, [index], network, checkpoint)
    if not (samples := int(np.isfinite(outcome.error_m).sum())):
        raise SimulationError("no_runs", f"run {index} broke off in its first step", "film another run")
    stride = max(
        1, round(_FRAME_S / scene.period_s), math.ceil(samples / _MOST_GIF_FRAMES) * (format == "gif")
    )
    frames = _frames(checkpoint, scene, outcome, sorted({*range(0, samples, stride), samples - 1}))
    return (_gif if format == "gif" else _mp4)(frames, stride * scene.period_s)


def _frames(
    checkpoint: Callable[[], None], scene: Scene, outcome: Outcome, samples: list[int]
) -> Iterator[Image.Image]:
    model, (run,) = _painted(scene), outcome.runs
    data, camera = mujoco.MjData(model), _camera(scene, outcome, samples)
    try:
        renderer = mujoco.Renderer(model, _HEIGHT, _WIDTH)
    except Exception as error:  # Each kind of OpenGL fails in a way of its own.
        raise SimulationError("no_renderer", f"the renderer cannot start: {error}", ADVICE) from None
    with renderer:
        for sample in samples:
            checkpoint()
            data.qpos[:] = outcome.log.positions[sample, :, 0]
            mujoco.mj_fwdKinematics(model, data)
            renderer.update_scene(data, camera)
            drawn, size = renderer.scene, np.full(3, camera.distance / 80)
            sphere = mujoco.mjtGeom.mjGEOM_SPHERE
            mujoco.mjv_initGeom(drawn.geoms[drawn.ngeom], sphere, size, run.goal, np.eye(3).ravel(), _GOAL)
            drawn.ngeom += 1
            frame = Image.fromarray(renderer.render())
            caption = f"run {run.run_index} ({run.failure or 'success'})   {outcome.time_s[sample]:.2f} s"
            ImageDraw.Draw(frame).text(
                (10, 8), caption, "white", font_size=15, stroke_width=2, stroke_fill="black"
            )
            yield frame


def _painted(scene: Scene) -> Any:
    """The model, with colours where its maker chose none."""
    model = copy.copy(scene.model)
    model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
    model.vis.headlight.ambient[:], model.vis.headlight.diffuse[:] = 0.45, 0.6
    colours = np.where((model.body_weldid[model.geom_bodyid] == 0)[:, None], _FIXED, _ARM)
    colours[model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)] = _GROUND
    colours[scene.object_geoms] = _OBJECT
    plain = (model.geom_rgba == _UNPAINTED).all(axis=1) & (model.geom_matid < 0)
    model.geom_rgba[plain] = colours[plain]
    model.site_rgba[:, 3] = 0
    return model


def _camera(scene: Scene, outcome: Outcome, samples: list[int]) -> Any:
    """One that has the arm and the goal in view throughout."""
    poses = outcome.qpos[samples[:: 1 + len(samples) // 20], :, 0]
    points = np.vstack([outcome.runs[0].goal, *map(scene.skeleton, poses)])
    low, high = points.min(axis=0), points.max(axis=0)
    camera = mujoco.MjvCamera()
    camera.lookat[:], camera.distance = (low + high) / 2, 1.6 * math.dist(low, high)
    camera.azimuth, camera.elevation = 125, -28
    return camera


def _gif(frames: Iterator[Image.Image], frame_s: float) -> bytes:
    first, file = next(frames).quantize(), io.BytesIO()
    # With one palette, only what moves is stored, and nothing flickers.
    others = (frame.quantize(palette=first, dither=Image.Dither.NONE) for frame in frames)
    first.save(file, "gif", save_all=True, append_images=others, duration=round(1000 * frame_s), loop=0)
    return file.getvalue()


def _mp4(frames: Iterator[Image.Image], frame_s: float) -> bytes:
    try:
        import av
    except ImportError:
        raise SimulationError(
            "no_renderer", "an .mp4 needs PyAV", "install `broker[video]`, or write a .gif"
        ) from None
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream(
            "h264", Fraction(1 / frame_s).limit_denominator(1000), width=_WIDTH, height=_HEIGHT
        )
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame))))
        container.mux(stream.encode())
    return file.getvalue()
