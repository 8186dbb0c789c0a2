// What each role may do. Erasing and managing people go with no role, unless a rule of the owner's says so.
@id("operator")
permit (
  principal in Role::"operator",
  action in [Action::"look", Action::"run_agents", Action::"run_upstreams"],
  resource
);

@id("reviewer")
permit (
  principal in Role::"reviewer",
  action in [Action::"look", Action::"read_rules", Action::"change_rules"],
  resource
);

@id("auditor")
permit (
  principal in Role::"auditor",
  action in [Action::"look", Action::"read_rules", Action::"read_record"],
  resource
);
