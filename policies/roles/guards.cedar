// No role reaches a higher one. These hold whatever the owner's own rules permit.
//
// An agent that acts for someone has their groups, their accounts upstream and their approvals.
@id("acts-for-another")
@message("only the owner can give a grant that acts for someone else")
@hint("let it act for you, or for nobody")
forbid (
  principal,
  action in [Action::"delegate", Action::"renew"],
  resource is Grant
)
when { resource has on_behalf_of && resource.on_behalf_of != principal.name };

// The workspace holds the owner's credential.
@id("reaches-workspace")
@message("only the owner can grant a tool that could reach the broker's workspace")
@hint("leave out the tools that run commands on the host, and those labelled `reaches-workspace`")
forbid (
  principal,
  action in [Action::"delegate", Action::"renew"],
  resource is Grant
)
unless { resource.workspace_tools.isEmpty() };

@id("host-file")
@message("only the owner can write a file on the host's machine")
@hint("make the token yourself and send `token_sha256`, as the command line and the Python client do")
forbid (principal, action, resource)
when { context.names_host_file };

// Groups bring roles, approvals and offers.
@id("promotion")
@message("only the owner can add someone to a group, or manage someone who has a role")
forbid (
  principal,
  action in Action::"manage_people",
  resource is Account
)
unless { resource.roles.isEmpty() && resource.added_groups.isEmpty() };

// Whoever adds them back holds their credential, and their groups return at their next sign-in.
@id("anothers-credential")
@message("only the owner can add back someone who signs in through the provider")
forbid (
  principal,
  action == Action::"add_person",
  resource is Account
)
when { resource.signs_in };

// The shipped rules are what keeps an agent within its grant, and out of the workspace.
@id("shipped-rules")
@message("only the owner can approve a change to `overrides/`")
forbid (
  principal,
  action in [Action::"approve_rules", Action::"roll_back_rules"],
  resource is Proposal
)
unless { resource.overrides.isEmpty() };

@id("second-reviewer")
@message("a change to the rules needs a second reviewer")
@hint("propose it, and ask another reviewer or the owner to approve it")
forbid (
  principal,
  action in Action::"change_rules",
  resource
)
when { context.second_reviewer }
unless { action in [Action::"propose_rules", Action::"reject_rules", Action::"diff_reload"] }
unless { action == Action::"approve_rules" && !(resource is Proposal && resource.by == principal.name) };
