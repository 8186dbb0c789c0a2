// For an agent that serves many people.
@id("user-required")
@message("the grant requires a user context, and the call has none")
@hint("send the call with the signed user context that the front end gave you")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context.grant.require_user }
unless { context has user };

// One person's conversation is closed to calls made for another, and to calls made for no one.
@id("session-scope")
@message("the session belongs to someone else")
@hint("use a session of the user that this call is made for")
forbid (
  principal,
  action in Action::"call",
  resource is Session
)
unless
{
  if
    resource has user
  then
    context has user &&
    context.user.id == resource.user.id &&
    context.user.tenant == resource.user.tenant
  else
    !(context has user)
};
