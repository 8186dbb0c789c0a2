// Each write resets the tally, and a test run counts only if it passed with no write under way.
@id("push-after-tests")
@message("the tests have not passed since the last write")
@hint("run `acme.run_tests`, and push once they pass")
forbid (
  principal,
  action == Action::"acme.push",
  resource
)
unless { context.tally.tests_passed > 0 };
