// A view or a function can still reach the table, so limit the database's own account too.
@id("read-only-sql")
@message("SQL may only read, and this has: {sql.kinds}")
forbid (
  principal,
  action == Action::"acme.query",
  resource
)
unless { context has sql && context.sql.kinds == ["select"] };

@id("no-salaries")
@message("the table `salaries` is closed to agents")
forbid (
  principal,
  action == Action::"acme.query",
  resource
)
when { context has sql && context.sql.tables.contains("salaries") };
