// A `number` is a decimal. Comparisons with literals of up to three places are exact.
@id("goal-height")
@message("the goal's height, {input.goal.z} m, is not from 0.05 to 0.2 m")
@hint("choose a goal in that range")
forbid (
  principal,
  action == Action::"experiments.save",
  resource
)
when { context.input.goal.z.lessThan(decimal("0.05")) || context.input.goal.z.greaterThan(decimal("0.2")) };
