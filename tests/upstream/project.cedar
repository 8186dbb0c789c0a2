@id("project-only")
@message("`{path}` is outside the project")
@hint("name a path in /srv/project")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context has path && !(context.path == "/srv/project" || context.path like "/srv/project/*") };

@id("no-dotenv")
@message("`{path}` holds secrets")
@hint("ask your user for what you need of it")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context has path && (context.path like "*/.env" || context.path like "*/.env.*") };

// It holds every committed file, and hooks and settings that git runs as programs.
@id("no-git-folder")
@message("`{path}` is git's own")
@hint("use the git tools")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context has path && (context.path like "*/.git" || context.path like "*/.git/*") };
