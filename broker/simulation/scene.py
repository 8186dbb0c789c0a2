"""A robot compiled with an experiment's obstacles, and where its parts are in MuJoCo's arrays."""

import difflib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from broker.simulation.arm import Arm, Link, Movable, Plane, Vector, outside_limits
from broker.simulation.experiment import JointInfo, Obstacle, invalid_model
from broker.simulation.kinematics import Array, Chain
from broker.simulation.robot import Robot

CONTROL_PERIOD_S = 0.02
SLIDE_M_PER_RAD = 0.1
"""What a setting in radians means for a slide."""

_BODY, _SUBTREE, _GEOM = mujoco.mjtObj.mjOBJ_BODY, mujoco.mjtObj.mjOBJ_XBODY, mujoco.mjtObj.mjOBJ_GEOM
_HINGE, _SLIDE = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
_PAYLOAD, _OBSTACLES, _TIP = "broker:payload", "broker:obstacles", "broker:tip"

# A run that diverges is reported in the evidence. MuJoCo would also print it, and leave a log file behind.
_log = mujoco.MjLogConfig.get()
_log.logto_console = _log.logto_file = False
_log.set()


class Contacts(NamedTuple):
    """Whether there is one, for each reading of the sensors."""

    forbidden: NDArray[np.bool_]
    obstructed: NDArray[np.bool_]
    """Those of the forbidden that are with an obstacle."""
    held: NDArray[np.bool_]
    """Between the object and the arm."""
    supported: NDArray[np.bool_]
    """Between the object and anything else."""


class _Servo(NamedTuple):
    actuator: int
    ctrl: int
    gear: float
    low: float
    high: float
    torque_limit: float


class Scene:
    """Adds to the robot: a payload at the tip, the obstacles, and sensors for the tip and contacts."""

    def __init__(self, robot: Robot, obstacles: Sequence[Obstacle] = ()) -> None:
        self.robot = robot
        with mujoco.MjVfs() as files:
            for name, data in robot.files.items():
                files[name] = data
            try:
                spec = mujoco.MjSpec.from_file(robot.main, vfs=files)
                spec.compiler.fusestatic = False
                self.model = spec.compile(vfs=files)
                self._find_parts()
                resting = self._resting_contacts(spec)
                self._add_parts(spec, obstacles)
                self._add_sensors(spec, resting)
                self.model = spec.compile(vfs=files)
            except ValueError as error:
                raise invalid_model(f"MuJoCo cannot load `{robot.main}`: {error}") from None
        self._find_parts()
        self.payload_body: int = self.model.body(_PAYLOAD).id
        self._tip_sensor = int(self.model.sensor(_TIP).adr[0])
        self.timestep_s: float = self.model.opt.timestep
        self.substeps = max(1, round(CONTROL_PERIOD_S / self.timestep_s))
        self.period_s = self.substeps * self.timestep_s
        self.arm = self._measured()
        self.chain = Chain(self.arm)

    def tip(self, sensordata: Array) -> Array:
        return sensordata[..., self._tip_sensor : self._tip_sensor + 3]

    def contacts(self, sensordata: Array) -> Contacts | None:
        """None if nothing touches, as is usual without an object."""
        counters = sensordata[..., self._tip_sensor + 3 :]
        if not counters.any():
            return None
        arm, struck, *others = np.moveaxis(counters, -1, 0)
        held, blocked, touched = others[-3:] if self.robot.object_body else np.zeros((3, *arm.shape))
        resting = sum(others[:-3] if self.robot.object_body else others)
        return Contacts(arm - resting - held + blocked > 0, struck + blocked > 0, held > 0, touched > held)

    def skeleton(self, qpos: Array) -> Array:
        """The base, each joint on the way out, and the tip, for drawing."""
        data = mujoco.MjData(self.model)
        data.qpos[:] = self.rest_qpos
        data.qpos[self.qpos_at] = qpos
        mujoco.mj_kinematics(self.model, data)
        base = data.xpos[self.model.body_parentid[self._root]]
        return np.vstack([base, data.xanchor[self._path], data.site_xpos[self._site]])

    def _find_parts(self) -> None:
        model, robot = self.model, self.robot
        self._site = _find("site", robot.tip_site, [model.site(i).name for i in range(model.nsite)])
        names = [model.joint(i).name for i in range(model.njnt)]
        self._joints = joints = [_find("joint", name, names) for name in robot.joints]
        self._path = _joints_to(model, model.site_bodyid[self._site])
        for joint in [*joints, *self._path]:
            if model.jnt_type[joint] not in (_HINGE, _SLIDE):
                raise invalid_model(
                    f"joint `{names[joint] or joint}` is free or a ball",
                    "a task needs an arm on a fixed base, with hinges and slides",
                )
        self.steered = [i for i, j in enumerate(joints) if j in self._path and names[j] in robot.steered]
        if not self.steered:
            raise invalid_model(f"none of the joints moves the site `{robot.tip_site}`")
        self._root = model.jnt_bodyid[self._path[0]]
        self.qpos_at, self.dof_at = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.per_radian: Array = np.where(model.jnt_type[joints] == _SLIDE, SLIDE_M_PER_RAD, 1.0)[:, None]
        self._find_servos(joints)
        self._find_start()
        self.object_at: int | None = None
        self.object_geoms: list[int] = []
        if robot.object_body:
            self._find_object(robot.object_body)

    def _find_object(self, name: str) -> None:
        model = self.model
        body = _find("body", name, [model.body(i).name for i in range(model.nbody)])
        solid = (model.geom_contype | model.geom_conaffinity) != 0
        self.object_geoms = np.flatnonzero(solid & (model.body_rootid[model.geom_bodyid] == body)).tolist()
        joint = model.body_jntadr[body]
        if joint < 0 or model.jnt_type[joint] != int(mujoco.mjtJoint.mjJNT_FREE) or not self.object_geoms:
            raise invalid_model(
                f"the body `{name}` cannot be moved",
                "an object needs a `<freejoint/>`, and a shape that collides",
            )
        self.object_at = int(model.jnt_qposadr[joint])

    def _movable(self) -> Movable | None:
        if self.object_at is None:
            return None
        data, geoms, origin = self._at_start, self.object_geoms, self.rest_qpos[self.object_at :][:3]
        turns, boxes = data.geom_xmat[geoms].reshape(-1, 3, 3), self.model.geom_aabb[geoms][:, None]
        centres = data.geom_xpos[geoms] + (turns * boxes[..., :3]).sum(axis=2)
        x, y, z = (
            (abs(centres - origin) + (abs(turns) * boxes[..., 3:]).sum(axis=2)).max(axis=0).round(9).tolist()
        )
        return Movable(_vector(origin), max(x, y), z)

    def _measured(self) -> Arm:
        model, data, joints = self.model, self._at_start, self._joints
        solid = (model.geom_contype | model.geom_conaffinity) != 0
        planes = np.flatnonzero(solid & (model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)))
        slides = (model.jnt_type == _SLIDE).tolist()
        return Arm(
            joints=self._described_joints(),
            steered=self.steered,
            links=[
                Link(joints.index(j), slides[j], _vector(data.xaxis[j]), _vector(data.xanchor[j]))
                for j in self._path
                if j in joints
            ],
            start_tip=_vector(data.site_xpos[self._site]),
            ground=[Plane(_vector(data.geom_xpos[g]), _vector(data.geom_xmat[g, 2::3])) for g in planes],
            object=self._movable(),
            timestep_s=self.timestep_s,
        )

    def _described_joints(self) -> list[JointInfo]:
        return [
            JointInfo(name=name, low=_finite(low), high=_finite(high), start=float(start))
            for name, low, high, start in zip(self.robot.joints, self.low, self.high, self.start, strict=True)
        ]

    def _find_servos(self, joints: list[int]) -> None:
        self._servos = _position_servos(self.model)
        for joint, name in zip(joints, self.robot.joints, strict=True):
            if joint not in self._servos:
                raise invalid_model(
                    f"joint `{name}` has no position servo",
                    f'add `<position joint="{name}" kp="…"/>` to the MJCF\'s `<actuator>`',
                )
        self.actuators, self.ctrl_at, self.gear, self.low, self.high, self.torque_limit = map(
            np.array, zip(*(self._servos[joint] for joint in joints), strict=True)
        )

    def _find_start(self) -> None:
        model, robot = self.model, self.robot
        self.rest_qpos: Array = (model.key_qpos[0] if model.nkey else model.qpos0).copy()
        self.start: Array = np.clip(self.rest_qpos[self.qpos_at], self.low, self.high)
        if robot.start is not None:
            if problem := outside_limits(self._described_joints(), robot.start):
                raise invalid_model(f"`start` {problem}")
            self.start = np.array(robot.start)
        self.rest_qpos[self.qpos_at] = self.start
        self.rest_ctrl: Array = np.zeros(model.nu)
        for joint, servo in self._servos.items():
            self.rest_ctrl[servo.ctrl] = servo.gear * self.rest_qpos[model.jnt_qposadr[joint]]
        self._at_start = mujoco.MjData(model)
        self._at_start.qpos[:] = self.rest_qpos
        mujoco.mj_fwdPosition(model, self._at_start)

    def _resting_contacts(self, spec: Any) -> list[tuple[str, str]]:
        """Shapes that already touch at the start, as a first link often does its base. These fail no run."""
        model = self.model
        names = []
        for pair in sorted({tuple(sorted(contact.geom.tolist())) for contact in self._at_start.contact}):
            if min(pair) < 0 or set(pair) & set(self.object_geoms):
                continue
            if any(self._path[0] in _joints_to(model, model.geom_bodyid[g]) for g in pair):
                first, second = (next(geom for geom in spec.geoms if geom.id == g) for g in pair)
                for geom in (first, second):
                    geom.name = geom.name or f"broker:geom{geom.id}"
                names.append((first.name, second.name))
        root = spec.bodies[self._root]
        self._root_name = root.name = root.name or "broker:root"
        return names

    def _add_parts(self, spec: Any, obstacles: Sequence[Obstacle]) -> None:
        carrier = spec.site(self.robot.tip_site).parent
        # Without an explicit centre of mass, MuJoCo would put an empty body's at twice its offset.
        carrier.add_body(
            name=_PAYLOAD, pos=self.model.site_pos[self._site], ipos=(0, 0, 0), explicitinertial=True
        )
        holder = spec.worldbody.add_body(name=_OBSTACLES)
        for box in obstacles:
            holder.add_geom(
                type=mujoco.mjtGeom.mjGEOM_BOX,
                pos=box.center.xyz,
                size=(box.size.x / 2, box.size.y / 2, box.size.z / 2),
                quat=(math.cos(box.yaw_rad / 2), 0, 0, math.sin(box.yaw_rad / 2)),
                # Every bit, so that it meets whichever collision groups the robot uses.
                contype=0x7FFFFFFF,
                conaffinity=0x7FFFFFFF,
                group=0,
            )

    def _add_sensors(self, spec: Any, resting: list[tuple[str, str]]) -> None:
        """The tip, and after it the counters that `contacts` reads."""
        spec.option.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
        spec.option.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        spec.add_sensor(
            name=_TIP,
            type=mujoco.mjtSensor.mjSENS_FRAMEPOS,
            objtype=mujoco.mjtObj.mjOBJ_SITE,
            objname=self.robot.tip_site,
        )
        arm = {"objtype": _SUBTREE, "objname": self._root_name}
        counters = [arm, arm | {"reftype": _BODY, "refname": _OBSTACLES}]
        counters += [{"objtype": _GEOM, "objname": a, "reftype": _GEOM, "refname": b} for a, b in resting]
        if name := self.robot.object_body:
            moved = {"reftype": _SUBTREE, "refname": name}
            obstacles = {"objtype": _BODY, "objname": _OBSTACLES}
            counters += [arm | moved, obstacles | moved, {"objtype": _SUBTREE, "objname": name}]
        found = 1 << int(mujoco.mjtConDataField.mjCONDATA_FOUND)
        for between in counters:
            spec.add_sensor(type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[found, 0, 1], **between)


def _vector(xyz: Array) -> Vector:
    x, y, z = xyz.tolist()
    return x, y, z


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _find(kind: str, name: str, names: list[str]) -> int:
    if name and name in names:
        return names.index(name)
    known = [known for known in names if known]
    near = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean `{near[0]}`?" if near else f"it has: {', '.join(known) or 'none'}"
    raise invalid_model(f"the model has no {kind} `{name}`", hint)


def _joints_to(model: Any, body: int) -> list[int]:
    """The joints from the world out to a body."""
    joints: list[int] = []
    while body:
        joints[:0] = range(model.body_jntadr[body], model.body_jntadr[body] + model.body_jntnum[body])
        body = model.body_parentid[body]
    return joints


def _position_servos(model: Any) -> dict[int, _Servo]:
    """By joint, the actuators whose force is kp * (ctrl - length), less any damping."""
    servos = {}
    for actuator in range(model.nactuator):
        kp = model.actuator_gainprm[actuator, 0]
        gear = float(model.actuator_gear[model.actuator_outadr[actuator], 0])
        if not (
            model.actuator_trntype[actuator] == int(mujoco.mjtTrn.mjTRN_JOINT)
            and model.actuator_biastype[actuator] == int(mujoco.mjtBias.mjBIAS_AFFINE)
            and model.actuator_dyntype[actuator] != int(mujoco.mjtDyn.mjDYN_INTEGRATOR)
            and model.actuator_biasprm[actuator, 1] == -kp != 0
            and gear
        ):
            continue
        joint, ctrl = int(model.actuator_trnid[actuator, 0]), int(model.actuator_ctrladr[actuator])
        low, high = model.jnt_range[joint] if model.jnt_limited[joint] else (-math.inf, math.inf)
        if model.actuator_ctrllimited[ctrl]:
            least, most = sorted(model.actuator_ctrlrange[ctrl] / gear)
            low, high = max(low, least), min(high, most)
        limits = [math.inf]
        if model.actuator_forcelimited[actuator]:
            limits.append(abs(model.actuator_forcerange[actuator] * gear).min())
        if model.jnt_actfrclimited[joint]:
            limits.append(abs(model.jnt_actfrcrange[joint]).min())
        servos[joint] = _Servo(actuator, ctrl, gear, low, high, min(limits))
    return servos
