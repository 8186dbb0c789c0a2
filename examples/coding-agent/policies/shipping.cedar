@id("no-forced-push")
@message("a forced push can destroy other people's commits")
@hint("add a commit instead, or ask your user to push")
forbid (principal, action == Action::"coding_agent.shell", resource)
when {
  context has command && context.command.program == "git" && context.command.arguments.contains("push") &&
  (context.command.arguments.containsAny(["-f", "-fu", "-uf", "-fv", "-vf", "-fq", "-qf", "--mirror"]) ||
   context.command.line like "* --force*" || context.command.line like "* push * +*")
};

@id("publish-or-deploy")
@approval("user")
@message("`{command.line}` publishes or deploys")
forbid (principal, action == Action::"coding_agent.shell", resource)
when {
  context has command &&
  ((["npm", "pnpm", "yarn", "bun", "cargo", "uv", "poetry", "hatch", "make", "just", "npx", "mvn", "gradlew", "fly",
     "firebase", "netlify", "vercel", "wrangler", "gcloud", "cdk"].contains(context.command.program) &&
    context.command.arguments.containsAny(["publish", "deploy", "release", "--prod"]) &&
    !context.command.arguments.containsAny(["build", "test"])) ||
   (["docker", "podman", "gem"].contains(context.command.program) && context.command.arguments.containsAny(["push", "--push"])) ||
   (["kubectl", "helm", "terraform", "tofu", "pulumi"].contains(context.command.program) &&
    context.command.arguments.containsAny(["apply", "install", "upgrade", "up", "delete", "uninstall", "destroy"])) ||
   context.command.line like "*twine upload*" ||
   context.command.line like "gh release create*" || context.command.line like "gh pr merge*" ||
   context.command.program like "deploy*")
}
unless { context.approvals.contains("publish-or-deploy") };

// The rest is "push only after tests". tallies.toml counts the label `tests`, and `edit` resets the count.
// A line's exit code is the tests' own only if they are `alone` on it, so `pytest || true` is no test run.
@id("label-tests")
@adds_label("tests")
permit (principal, action == Action::"coding_agent.shell", resource)
when {
  context has command && context.command.alone &&
  (["pytest", "tox", "nox"].contains(context.command.program) ||
   (context.command.program like "python*" && context.command.line like "* -m pytest*") ||
   context.command.line like "uv run pytest*" || context.command.line like "poetry run pytest*" ||
   context.command.line like "npm run test*" || context.command.line like "npm test*" ||
   context.command.line like "pnpm test*" || context.command.line like "yarn test*" ||
   context.command.line like "cargo test*" || context.command.line like "go test*" ||
   context.command.line == "make test") &&
  !context.command.arguments.containsAny(["-h", "--help", "--version", "--co", "--collect-only", "--no-run"])
};

@id("label-edit")
@adds_label("edit")
permit (principal, action in Action::"writes", resource)
when {
  (context has path && context.path like "/srv/project/*" && (!(context has command) || context.path_written)) ||
  (context has command &&
   (["patch", "apply_patch"].contains(context.command.program) ||
    (["sed", "perl"].contains(context.command.program) && (context.command.line like "* -i*" || context.command.line like "* -pi*")) ||
    (["rm", "mv", "cp", "tee"].contains(context.command.program) && context has path && context.path like "/srv/project/*") ||
    (context.command.program == "git" &&
     context.command.arguments.containsAny(["apply", "am", "merge", "pull", "rebase", "cherry-pick", "revert", "restore", "pop", "--hard"]))))
};

@id("label-push")
@adds_label("push")
permit (principal, action == Action::"coding_agent.shell", resource)
when {
  context has command && context.command.program == "git" && context.command.arguments.contains("push") &&
  !(context.command.line like "git stash *")
};

@id("push-after-tests")
@message("the tests have not run since the last edit")
@hint("run them as a command of their own, with no pipe, `&&` or `||`, and push once they pass")
forbid (principal, action == Action::"coding_agent.shell", resource)
when { context.labels.contains("push") && context.tally.tests_run == 0 };

// Codex never gives an exit code, so its pushes always come here.
@id("push-without-a-pass")
@approval("user")
@message("the tests ran, but they failed or the client gave no exit code")
forbid (principal, action == Action::"coding_agent.shell", resource)
when { context.labels.contains("push") && context.tally.tests_run > 0 && context.tally.tests_passed == 0 }
unless { context.approvals.contains("push-without-a-pass") };
