// What a grant reaches: its tools, its tasks and its records.
@id("capability")
@message("the grant does not include `{tool}`")
@hint("use a tool that `discover` lists, or ask the owner for a grant that includes this one")
forbid (
  principal,
  action in Action::"call",
  resource
)
unless { context.grant.capabilities.contains(context.tool) };

// A task has a `task`, and so has each record in it.
@id("task-scope")
@message("the grant does not include the task `{task}`")
@hint("check its spelling with `tasks.discover`, or ask the owner for a grant with this task in `tasks`")
forbid (
  principal,
  action in [Action::"call", Action::"release"],
  resource
)
when { resource has task && !context.grant.tasks.contains(resource.task) };

// A record's scopes are its own id, its experiment's, and the grants that it was made under.
@id("record-scope")
@message("the grant does not reach this record")
@hint("use a record made under this grant, or ask the owner for a grant with this one in `resources`")
forbid (
  principal,
  action in [Action::"call", Action::"release"],
  resource is Record
)
unless { context.grant.resources.containsAny(resource.scopes) };
