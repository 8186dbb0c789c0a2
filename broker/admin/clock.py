"""The way back to true time, after the machine's clock has been ahead and the host has followed it."""

from functools import partial

from pydantic import StrictBool

from broker.admin.actions import Act, Action
from broker.admin.consent import time_in_words
from broker.admin.grants import end_grants
from broker.config.models import StrictModel
from broker.domain.errors import Failure
from broker.domain.times import to_text
from broker.gate.clock import Clock
from broker.policy.counting import CLOCK_RESET

SLACK_MS = 60_000
"""A lead this small comes from ordinary corrections of the machine's time, and is not reported."""


class ResetClock(StrictModel):
    dry_run: StrictBool = False
    """Only say what it would do."""


def clock_health(clock: Clock) -> dict[str, object]:
    ahead_ms = clock.now_ms() - clock.wall_ms()
    problem = f"the host's time is {time_in_words(ahead_ms / 1000)} ahead; see `broker clock reset`"
    return {"now": clock.now(), "problem": problem if ahead_ms > SLACK_MS else None}


def reset_clock(act: Act, arguments: ResetClock) -> object:
    """Return the host's time to the machine's. So that nothing revives or lasts too long, this revokes each
    grant that has expired only by the wrong time, and each that was made in the future."""
    clock, store = act.gate.clock, act.store
    wrong_ms, true = clock.now_ms(), to_text(clock.wall_ms())
    if act.now <= true:
        raise Failure("clock_not_ahead", "the host's time is not ahead of the machine's, so nothing was done")
    grants = [g for g in store.grants.unrevoked() if true < g.expires_at <= act.now or true < g.created_at]
    times = {"from": act.now, "to": true}
    if arguments.dry_run:
        return {**times, "revoked_grants": [grant.grant_id for grant in grants]}
    for item in store.inbox.all():
        if item.expires_at <= act.now:
            act.gate.approvals.lapse(item)
    revoked = end_grants(act, grants)
    store.rewind(true)
    store.database.on_failure(partial(clock.never_before, wrong_ms))
    clock.reset()
    act.detail.event, act.detail.arguments = CLOCK_RESET, times
    return {**times, "revoked_grants": revoked}


RESET_CLOCK = Action("reset_clock", ResetClock, reset_clock)
