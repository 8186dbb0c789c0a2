"""Runs the baseline and the learned controller under the same draws: `python compare.py CREDENTIAL`."""

import sys

from broker.client import Client, result_of

GOALS = {"goal_x": [0.2, 0.25, 0.3, 0.35], "goal_y": [-0.15, 0.05], "goal_z": [0.05, 0.2]}


def evidence_of(agent, controller):
    experiment = {"task": "so101-reach", "goal": {"x": 0.25, "y": 0, "z": 0.15}, "controller": controller}
    saved = result_of(agent.call("experiments.save", experiment))
    prepared = result_of(agent.call("experiments.prepare", {"revision": saved["revision"]}))
    start = {**prepared, "runs": 96, "seed": 1, "sweep": GOALS}
    return result_of(agent.call("simulation.start", start, wait=True))["evidence"]


with Client(sys.argv[1]) as agent:
    both = {"a": evidence_of(agent, {}), "b": evidence_of(agent, {"learned": "reach"})}
    found = result_of(agent.call("evidence.compare", both, wait=True))

for side, name in (("a", "baseline"), ("b", "learned")):
    error_mm = 1000 * found["final_error_m"][f"mean_{side}"]
    print(f"{name}: {found[f'success_rate_{side}']:.0%} of {found['pairs']} runs, {error_mm:.1f} mm off")
print(f"McNemar's p = {found['p_value']:.2f}")
