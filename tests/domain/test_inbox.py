import pytest

from broker.domain.actors import Actor
from broker.domain.facts import Rule
from broker.domain.grants import Person, User
from broker.domain.inbox import Item

TEXTS = ("client_id", "client_name", "operation_id", "grant_id", "tool", "created_at", "wanted_until")


@pytest.mark.parametrize(
    ("person", "may_decide"),
    [
        (Person(name="bea", groups=("finance",)), ["large"]),
        (Person(name="ann", email="ann@example.com", groups=("finance",)), ["elevated"]),
        (Person(name="ann", groups=("finance",)), []),
        (Person(name="annie", email="ann@example.com", groups=("finance",)), []),
    ],
    ids=["another", "the requester", "her name given to another", "the requester under a new name"],
)
def test_whoever_may_be_the_requester_does_not_approve_for_their_group(person, may_decide):
    item = Item(
        kind="approval",
        arguments={},
        user=User(id="ann@example.com"),
        person="ann",
        rules=(Rule("large", "", approver="finance"), Rule("elevated", "", approver="user")),
        expires_at="",
        **dict.fromkeys(TEXTS, ""),
    )
    assert [rule.id for rule in item.decidable_by(Actor.of(person))] == may_decide
