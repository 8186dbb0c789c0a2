// What could not be parsed or scanned may hold anything, so no rule on its contents can be trusted.
// This file is loaded only where a tool declares `urls`, `emails` or `sql`, or a rule reads `found`.
@id("unreadable-argument")
@message("the broker cannot tell for certain what this holds: {unreadable}")
@hint("send less at a time, and write each URL, address and statement in its plainest form")
forbid (
  principal,
  action in [Action::"call", Action::"release"],
  resource
)
when { context.unreadable.containsAny(["url", "email", "sql", "text"]) };
