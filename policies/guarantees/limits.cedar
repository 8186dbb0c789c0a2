// No call or result that spends from a budget takes it past its limit.
@id("nothing-past-a-limit")
forbid (
  principal,
  action in [Action::"call", Action::"release"],
  resource
)
when
{
  (context.cost.tool_calls > 0 &&
   context.used.tool_calls + context.cost.tool_calls > context.grant.limits.tool_calls) ||
  (context.cost.simulation_runs > 0 &&
   context.used.simulation_runs + context.cost.simulation_runs > context.grant.limits.simulation_runs) ||
  (context.cost.transmission_bytes > 0 &&
   context.used.transmission_bytes + context.cost.transmission_bytes > context.grant.limits.transmission_bytes)
};
