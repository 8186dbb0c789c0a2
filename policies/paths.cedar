// The workspace holds the owner's credential, the keys, these rules and the record. A tool that
// writes may not name a folder above it either, since moving or removing that takes the workspace too.
// Both facts ignore letter case, as macOS does.
@id("workspace-paths")
@message("`{path}` would reach the broker's own workspace")
@hint("name a path that is not inside the workspace and, to write, not above it")
forbid (
  principal,
  action in Action::"call",
  resource
)
when
{ context has path && (context.path_in_workspace || (action in Action::"writes" && context.path_above_workspace)) };
