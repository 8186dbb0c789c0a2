// The one permit. Every other rule is a forbid, and a forbid always wins. So each denial
// has a name, and a further permit cannot widen a grant.
@id("permit")
permit (
  principal,
  action in [Action::"call", Action::"release"],
  resource
);
