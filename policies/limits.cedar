// Budgets. `used` is what the grant and its sub-grants had spent before this decision.
@id("limit-tool-calls")
@message("{used.tool_calls} of {limits.tool_calls} tool calls are used")
@hint("ask the owner to renew the grant, or for one with more `tool_calls`")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context.used.tool_calls + context.cost.tool_calls > context.grant.limits.tool_calls };

// A result's size is known only at its release. Before that, a call is denied if nothing is left.
@id("limit-transmission-bytes")
@message("the result does not fit: {used.transmission_bytes} of {limits.transmission_bytes} transmission bytes are used")
@hint("ask for less if any bytes are left, or ask the owner for a grant with more `transmission_bytes`")
forbid (
  principal,
  action in [Action::"discloses", Action::"release"],
  resource
)
when
{
  if
    action in Action::"discloses"
  then
    context.used.transmission_bytes >= context.grant.limits.transmission_bytes
  else
    context.cost.transmission_bytes > 0 &&
    context.used.transmission_bytes + context.cost.transmission_bytes > context.grant.limits.transmission_bytes
};

@id("limit-simulation-runs")
@message("the call needs {cost.simulation_runs} simulation runs, and {used.simulation_runs} of {limits.simulation_runs} are used")
@hint("{remaining.simulation_runs} runs are left; for more, ask the owner for a grant with more `simulation_runs`")
forbid (
  principal,
  action in Action::"call",
  resource
)
when
{
  context.cost.simulation_runs > 0 &&
  context.used.simulation_runs + context.cost.simulation_runs > context.grant.limits.simulation_runs
};
