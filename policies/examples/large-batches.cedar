// The `unless` names the rule's own id: that is what an approval lifts.
@id("big-batch")
@approval("owner")
@message("{input.runs} runs are more than 500, and need approval")
forbid (
  principal,
  action == Action::"simulation.start",
  resource
)
when { context.input.runs > 500 }
unless { context.approvals.contains("big-batch") };
