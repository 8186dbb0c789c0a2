// A shell line that cannot be read may run anything, but most are harmless, so a person looks at it.
// This file is loaded only where a tool declares `commands`.
@id("unreadable-command")
@approval("user")
@message("the broker cannot tell for certain what this line runs or writes")
@hint("write out each program and each redirection's file, and use no `eval` and no shell that reads its input")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context.unreadable.contains("command") }
unless { context.approvals.contains("unreadable-command") };
