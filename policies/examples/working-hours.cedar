// Writes only from 09:00 to 18:00 at UTC+1. Cedar knows offsets, not time zones or weekdays, so
// change the offset when the clocks change.
@id("working-hours")
@message("`{tool}` writes, and it is outside working hours (09:00 to 18:00, UTC+1)")
@hint("call again after 09:00")
forbid (
  principal,
  action in Action::"writes",
  resource
)
unless
{
  context.now.offset(duration("1h")).toTime() >= duration("9h") &&
  context.now.offset(duration("1h")).toTime() < duration("18h")
};
