// Every declared path of every tool stays in one folder. The pattern ends in `/*`, since
// "/srv/notes*" would also match /srv/notes-private.
@id("notes-only")
@message("`{path}` is outside /srv/notes")
@hint("name a path in /srv/notes")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context has path && !(context.path == "/srv/notes" || context.path like "/srv/notes/*") };
