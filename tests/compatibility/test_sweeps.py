"""A rule that held a saved field under 0.1.0 still holds it, though a sweep can now stand in for it."""

import pytest

from tests.harness import local_host

RULES = """
@id("near") forbid (principal, action == Action::"experiments.save", resource)
unless { context.input.object_start == {x: decimal("0.22"), y: decimal("0.0")} };
@id("calm") forbid (principal, action == Action::"experiments.save", resource)
when { context.input.randomization.start_rad.greaterThan(decimal("0.2"))
  || context.input.randomization.mass.greaterThan(decimal("0.2"))
  || context.input.randomization.encoder_offset_rad.greaterThan(decimal("0.1")) };
@id("rows") forbid (principal, action == Action::"simulation.start", resource)
when { context.input has sweep && ![decimal("0.01")].containsAll(context.input.sweep.object_y) };
@id("trial") @shadow forbid (principal, action == Action::"simulation.start", resource)
when { context.input has sweep && !context.input.sweep.object_x.isEmpty() };
"""
STOPPED_BY = {
    "object_x": "near",
    "start_rad": "calm",
    "mass_scale": "calm",
    "object_y": None,  # A rule has seen it.
    "friction_scale": None,  # No rule reads its field.
    "encoder_offset_rad": None,  # 0.1.0 could sweep it.
}


@pytest.mark.anyio
async def test_a_newer_axis_waits_for_a_rule_of_its_own(tmp_path):
    async with local_host(tmp_path, rules=RULES) as local:
        agent = await local.agent(tasks=["so101-push"])
        push = {"task": "so101-push", "goal": {"x": 0.27, "y": 0, "z": 0}, "duration_s": 0.1}
        start = {"preparation": (await agent.prepared(**push))["preparation"], "runs": 1, "seed": 1}
        for axis, rule in STOPPED_BY.items():
            begun = await agent.call("simulation.start", start | {"sweep": {axis: [0.01]}})
            assert begun.status == ("failed" if rule else "running"), axis
            assert not rule or f"`sweep.{axis}` would get round the rule `{rule}`" in begun.error.message
    assert begun.remaining.simulation_runs == 10**4 - 3
