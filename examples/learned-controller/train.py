"""Trains a 64 by 64 network to imitate inverse kinematics on so101-reach: `python train.py reach.onnx`."""

import sys
from importlib.resources import files

import mujoco
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# The observation of so101-reach, and how much of it is 1 to the network.
INPUTS, JOINTS, STEERED = 25, 6, 4
COMMAND, TIP, GOAL = 12, 18, 21
ERROR_M, STEP_RAD = 0.03, 0.03

random = np.random.default_rng(0)


def demonstrations(count):
    """Poses and the tip's errors, each with one step of damped least squares."""
    model = mujoco.MjModel.from_xml_path(str(files("broker") / "simulation/models/so101.xml"))
    data, site = mujoco.MjData(model), model.site("gripperframe").id
    poses = random.uniform([-1, -1.2, -0.8, -0.4], [1, 0.8, 1.4, 1.4], (count, STEERED))
    jacobians = np.zeros((count, 3, JOINTS))
    for pose, jacobian in zip(poses, jacobians, strict=True):
        data.qpos[:STEERED] = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_jacSite(model, data, jacobian, None, site)
    # Most errors are small, since that is where precision counts.
    errors = random.uniform(-1, 1, (count, 3)) * random.uniform(0, 1, (count, 1))
    arm, turned = jacobians[..., :STEERED], jacobians[..., :STEERED].swapaxes(1, 2)
    steps = turned @ np.linalg.solve(arm @ turned + 0.03**2 * np.eye(3), ERROR_M * errors[..., None])
    return np.hstack([poses, errors]).astype("f"), (0.1 * steps[..., 0] / STEP_RAD).astype("f")


def fit(features, targets, steps=3000):
    """Least squares by Adam. Returns each layer's weights and bias."""
    shapes = [(features.shape[1], 64), (64,), (64, 64), (64,), (64, STEERED), (STEERED,)]
    parameters = [random.normal(0, 0.5 * shape[0] ** -0.5, shape).astype("f") for shape in shapes]
    means, squares = ([np.zeros_like(each) for each in parameters] for _ in range(2))
    w1, b1, w2, b2, w3, b3 = parameters
    for step in range(steps):
        rows = random.integers(len(features), size=128)
        h1 = np.tanh(features[rows] @ w1 + b1)
        h2 = np.tanh(h1 @ w2 + b2)
        d3 = h2 @ w3 + b3 - targets[rows]
        d2 = d3 @ w3.T * (1 - h2 * h2)
        d1 = d2 @ w2.T * (1 - h1 * h1)
        gradients = [features[rows].T @ d1, d1.sum(0), h1.T @ d2, d2.sum(0), h2.T @ d3, d3.sum(0)]
        for parameter, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient * gradient - square)
            parameter -= 0.005 * (1 - step / steps) * mean / (np.sqrt(square) + 1e-8)
    return parameters


def exported(w1, b1, w2, b2, w3, b3):
    """The graph picks the features from the observation, and adds the network's step to the last command."""
    pick = np.eye(INPUTS)
    constants = {
        "pose": pick[:, :STEERED] @ w1[:STEERED],
        "error": (pick[:, GOAL : GOAL + 3] - pick[:, TIP : TIP + 3]) / ERROR_M,
        "command": pick[:, COMMAND : COMMAND + JOINTS],
        "w1": w1[STEERED:],
        "w2": w2,
        "w3": STEP_RAD * w3 @ np.eye(STEERED, JOINTS),
        "b1": b1,
        "b2": b2,
        "b3": STEP_RAD * b3 @ np.eye(STEERED, JOINTS),
        "low": -1,
        "high": 1,
    }
    nodes = [
        ("MatMul", "observation error", "far"),
        ("Clip", "far low high", "near"),
        ("Gemm", "observation pose b1", "posed"),
        ("Gemm", "near w1 posed", "z1"),
        ("Tanh", "z1", "h1"),
        ("Gemm", "h1 w2 b2", "z2"),
        ("Tanh", "z2", "h2"),
        ("Gemm", "h2 w3 b3", "step"),
        ("Gemm", "observation command step", "action"),
    ]
    graph = helper.make_graph(
        [helper.make_node(operator, inputs.split(), [output]) for operator, inputs, output in nodes],
        "reach",
        [helper.make_tensor_value_info("observation", TensorProto.FLOAT, ["runs", INPUTS])],
        [helper.make_tensor_value_info("action", TensorProto.FLOAT, ["runs", JOINTS])],
        [numpy_helper.from_array(np.array(value, "f"), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


if __name__ == "__main__":
    onnx.save(exported(*fit(*demonstrations(20_000))), sys.argv[1])
