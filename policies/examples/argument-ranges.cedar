// A `number` is a decimal. Comparisons with literals of up to three places are exact.
// This is the nominal goal: `randomization.goal_m` scatters it, and can be bounded in the same way.
@id("goal-height")
@message("the goal's height, {input.goal.z} m, is not from 0.05 to 0.2 m")
@hint("choose a goal in that range")
forbid (
  principal,
  action == Action::"experiments.save",
  resource
)
when { context.input.goal.z.lessThan(decimal("0.05")) || context.input.goal.z.greaterThan(decimal("0.2")) };

// A sweep stands in for the saved value. Cedar cannot compare the members of a set, so none are taken.
@id("goal-height-swept")
@message("the goal's height may not be swept")
@hint("save an experiment for each height")
forbid (
  principal,
  action == Action::"simulation.start",
  resource
)
when { context.input has sweep && !context.input.sweep.goal_z.isEmpty() };
