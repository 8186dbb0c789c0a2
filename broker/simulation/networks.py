"""Learned controllers, in ONNX. onnxruntime loads on first use, and only in a worker."""

import hashlib
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from broker.simulation.conditions import Conditions
from broker.simulation.experiment import SimulationError
from broker.simulation.kinematics import Array
from broker.simulation.robot import Network
from broker.simulation.scene import Scene

MAX_ONNX_BYTES = 32 << 20
_ROWS = 16
"""Batches are padded to a multiple of this, since kernels for a batch's last few rows may round otherwise."""


class Learned:
    """Asks the network once a control step, for the whole chunk. `Robot.observation` has the layout."""

    def __init__(self, scene: Scene, conditions: Conditions, network: Network) -> None:
        self._scene, self._goal, self._session = scene, conditions.goal, _session(network.onnx)
        self._command = self._encoders = conditions.start_qpos + conditions.encoder_offset

    def __call__(self, time_s: float, encoders: Array, pose: Array) -> Array:
        scene = self._scene
        parts = {
            "qpos": encoders,
            "qvel": (encoders - self._encoders) / scene.period_s,
            "command": self._command,
            "tip": scene.chain.locate(encoders, jacobian=False)[0],
            "goal": self._goal,
            "time_s": np.full_like(encoders[:1], time_s),
            "object": pose[:3],
            "object_quat": pose[3:],
        }
        action = _infer(self._session, np.vstack([parts[name] for name in scene.robot.observation]))
        if action.shape != encoders.shape:
            raise _invalid(f"the controller answered {action.shape[::-1]} for {encoders.shape[1]} runs")
        finite = np.isfinite(action)
        action = np.clip(action, scene.low[:, None], scene.high[:, None])
        # A run that is given NaN ends there, and the network is never handed it back.
        self._encoders, self._command = encoders, np.where(finite, action, self._command)
        return np.where(finite, action, np.nan)


def load(_checkpoint: Callable[[], None], path: Path, pin: str | None) -> Network:
    try:
        with path.open("rb") as file:
            onnx = file.read(MAX_ONNX_BYTES + 1)
    except OSError as error:
        raise _invalid(f"cannot read `{path}`: {error.strerror}") from None
    if len(onnx) > MAX_ONNX_BYTES:
        raise _invalid(f"`{path.name}` is larger than {MAX_ONNX_BYTES >> 20} MiB")
    digest = hashlib.sha256(onnx).hexdigest()
    if pin is not None and pin.lower() != digest:
        hint = f"restore `{path.name}`, or pin the new digest if you meant the change"
        raise SimulationError("controller_changed", f"`sha256` is {pin}, but the file's is {digest}", hint)
    session = _session(onnx)
    inputs, outputs = _width(session.get_inputs(), "input"), _width(session.get_outputs(), "output")
    probe = np.random.default_rng(0).uniform(-1, 1, (inputs, 3 * _ROWS))
    together, alone = _infer(session, probe), _infer(session, probe[:, -1:])
    if not np.array_equal(together[:, -1:], alone, equal_nan=True):
        raise _invalid(
            "its action for one run is random, or depends on the other runs, so evidence would not replay",
            "export it in evaluation mode, with the mean action in place of a sample",
        )
    return Network(onnx=onnx, digest=digest, inputs=inputs, outputs=outputs)


def _width(tensors: list[Any], side: str) -> int:
    match [(tensor.type, *tensor.shape) for tensor in tensors]:
        case [("tensor(float)", str() | None, int(width))]:
            return width
    found = ", ".join(f"{tensor.type} {tensor.shape}" for tensor in tensors) or "none"
    raise _invalid(
        f"it needs one {side} of float32 [runs, numbers], and has {found}",
        "export it with a first axis of any length",
    )


@lru_cache(maxsize=2)
def _session(onnx: bytes) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise _invalid("a learned controller needs onnxruntime", "install `broker[learned]`") from None
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # Weights in another file would escape the digest, so they are looked for where there is none.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    try:
        return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no base class of their own.
        raise _invalid(
            f"onnxruntime cannot load it: {error}", "it must be one ONNX file, with its weights inside"
        ) from None


def _infer(session: Any, observation: Array) -> Array:
    """From (inputs, runs) to (outputs, runs)."""
    inputs, runs = observation.shape
    rows = np.empty((runs + -runs % _ROWS, inputs), np.float32)
    rows[:runs], rows[runs:] = observation.T, observation[:, -1]
    try:
        (action,) = session.run(None, {session.get_inputs()[0].name: rows})
    except Exception as error:
        raise _invalid(f"onnxruntime cannot run the controller: {error}") from None
    return np.array(action[:runs].T, float, order="C")


def _invalid(message: str, hint: str = "") -> SimulationError:
    return SimulationError("invalid_controller", " ".join(message.split()), hint)
