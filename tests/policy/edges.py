"""Requests near the rules' edges: one that is allowed, with a fact or two moved.

To cover a new fact, give it a harmless value in `allowed_request`, and write a `@move` for it.
"""

from msgspec.structs import replace

from broker.domain.facts import (
    WORKSPACE,
    ChainedGrant,
    Command,
    Email,
    Facts,
    GrantFacts,
    NamedFile,
    Resource,
    Sql,
    Url,
)
from broker.domain.grants import Limits, Usage, User
from broker.domain.times import from_text, to_text
from broker.policy.schema import actions_of
from tests.policy import helpers

ID = "00000000-0000-4000-8000-00000000000"
"""With one more digit."""
EXPIRY = "2030-01-07T13:00:00.000Z"
ANA = User(id="ana", tenant="acme", groups=("finance",))
USERS = [None, ANA, replace(ANA, groups=()), replace(ANA, tenant=""), replace(ANA, id="bo")]
URLS = [
    Url("https", "docs.example.com", 443, "/a"),
    Url("http", "10.0.0.1", 80, "/", "10.0.0.1"),
    Url("https", "[::1]", 8443, "/", "::1"),
]
EMAILS = [Email("jo@example.com", "example.com"), Email("jo@other.test", "other.test")]
STATEMENTS = [Sql(("select",), ("orders",), ()), Sql(("delete", "select"), ("salaries",), ("now",))]
COMMANDS = [
    Command("git", ("push",), "git push", literal=True, alone=True),
    Command("cat", ("$f",), "cat $f", literal=False, alone=False),
]
TALLIES = 'calls = { tools = ["call"] }\nrefunded = { tools = ["shop.refund"], sum = "input.amount" }\n'

CATALOG = replace(
    helpers.CATALOG,
    tools=(
        *helpers.CATALOG.tools,
        helpers.tool("grants.delegate", {"client_id": helpers.TEXT}, writes=True),
        helpers.tool("shop.close", band="critical", writes=True),
        helpers.tool(
            "web.send", dict.fromkeys("ueq", helpers.TEXT), urls=("u",), emails=("e",), sql={"q": "sqlite"}
        ),
        helpers.tool("shell.run", {"c": helpers.TEXT}, commands=("c",)),
    ),
)
ACTIONS = actions_of(CATALOG)
TOOLS = [*CATALOG.tools, CATALOG.tools[4], CATALOG.tools[4]]
MOVES = []


def near_an_edge(random):
    facts = allowed_request(random)
    for change in random.sample(MOVES, random.choice([1, 2, 2])):
        facts = change(random, facts)
    return facts


def allowed_request(random):
    """The shipped rules allow it."""
    tool, is_call = random.choice(TOOLS), random.random() < 0.6
    arguments = {"amount": 1, "runs": 2, "seed": 0, "task": "reach", "path": "", "client_id": f"{ID}1"}
    arguments |= some(random, {"note": "x", "tags": ["a"], "to": {"bank": random.choice(["b", None])}})
    resources = [
        WORKSPACE,
        Resource("Task", random.choice(["reach", "push"])),
        Resource("Record", "r1", random.choice(["reach", None]), random.choice(["evidence", None]), ("r1",)),
        Resource("Session", "s", user=ANA),
    ]
    items = {"urls": URLS, "emails": EMAILS, "sql": STATEMENTS}
    items = random.choice([items, {"commands": COMMANDS}]) if is_call else {}
    return Facts(
        action="call" if is_call else "release",
        tool=tool.id,
        now=random.choice(["2030-01-07T11:00:00.000Z", "2030-01-07T12:30:00.000Z"]),
        chain=tuple(ample_grant(random, number) for number in range(random.choice([1, 1, 2]))),
        resources=tuple(random.sample(resources, random.choice([1, 1, 1, 2]))),
        present=True,
        cost=Usage(1, 0, random.choice([0, 2])) if is_call else Usage(0, random.choice([0, 1, 50])),
        input=arguments if is_call else None,
        paths=("/srv/a",) if tool.paths and is_call else (),
        workspace="/home/w",
        approvals=("band-elevated", "band-critical") if is_call else (),
        seen=random.choice([(), ("private",)]),
        user=ANA,
        labels=random.choice([(), ("outbound",), ("outbound", "private")]),
        found=random.choice([None, (), ("card",), ("card", "secret")]),
        **some(random, items, one_or_two),
    )


def ample_grant(random, number):
    grant = GrantFacts(
        grant_id=f"{ID}{number}",
        client_id=f"{ID}{random.randrange(2)}",
        client_name=random.choice(["ann", 'b"\n']),
        capabilities=tuple(ACTIONS),
        tasks=("reach", "push"),
        resources=("r1", "grant:g0"),
        expires_at=EXPIRY,
        transmission=True,
        delegates=(f"{ID}1",),
        limits=Limits(9, 999, 7),
    )
    tally = {"calls": around(random, 20), "refunded": random.choice(["499.9999", "500.0000", "500.0001"])}
    return ChainedGrant(grant, Usage(*(random.choice([0, 1, 2]) for _ in range(4))), tally)


def some(random, items, choose=lambda _, value: value):
    return {name: choose(random, value) for name, value in items.items() if random.random() < 0.6}


def one_or_two(random, items):
    return tuple(random.sample(items, random.choice([1, 1, 1, 1, 2])))


def around(random, bound):
    return bound + random.choice([-1, 0, 1])


def with_terms(random, facts, **terms):
    """Changes any one grant of the chain."""
    chain, index = list(facts.chain), random.randrange(len(facts.chain))
    chain[index] = replace(chain[index], grant=replace(chain[index].grant, **terms))
    return replace(facts, chain=tuple(chain))


def move(change):
    MOVES.append(change)
    return change


@move
def clock(random, facts):
    return replace(facts, now=to_text(around(random, from_text(EXPIRY))))


def budget(figure):
    def change(random, facts):
        chain, index = list(facts.chain), random.randrange(len(facts.chain))
        link = chain[index]
        bound = getattr(link.grant.limits, figure) - getattr(facts.cost, figure)
        chain[index] = replace(link, used=replace(link.used, **{figure: around(random, bound)}))
        return replace(facts, chain=tuple(chain))

    return change


MOVES += map(budget, Limits.__struct_fields__)


@move
def switch(random, facts):
    return with_terms(random, facts, **random.choice([{"revoked": True}, {"read_only": True}]))


@move
def consent(random, facts):
    return with_terms(random, facts, transmission=False)


@move
def capability(random, facts):
    missing = random.choice([facts.tool, random.choice(TOOLS).id])
    return with_terms(random, facts, capabilities=tuple(name for name in ACTIONS if name != missing))


@move
def reach(random, facts):
    narrower = [{"tasks": ("reach",)}, {"tasks": ()}, {"resources": ("grant:g0",)}, {"resources": ("r1",)}]
    record = Resource("Record", "r1", "push", "evidence", ("r1",))
    return with_terms(random, replace(facts, resources=(record,)), **random.choice(narrower))


@move
def recipient(random, facts):
    named = random.choice([{}, {"client_id": f"{ID}0"}, {"client_id": f"{ID}1"}])
    return replace(facts, tool="grants.delegate", input=named) if facts.action == "call" else facts


@move
def presence(random, facts):
    return replace(facts, present=False)


@move
def user(random, facts):
    changed = replace(facts, user=random.choice([None, *USERS]))
    return with_terms(random, changed, require_user=random.random() < 0.7)


@move
def session(random, facts):
    return replace(facts, resources=(Resource("Session", "s", user=random.choice(USERS)),))


@move
def path(random, facts):
    if facts.action == "release":
        return facts
    near = random.choice(["/home/w", "/home/w/x", "/home/W", "/home/wx", "/home", "/"])
    paths = random.choice([(near,), ("/srv/a", near)])
    tool = random.choice(["files.read", "files.write"])
    return replace(facts, tool=tool, input={"path": ""}, paths=paths, files=())


@move
def approval(random, facts):
    if facts.action == "release":
        return facts
    approvals = random.choice([(), ("band-elevated",), ("band-critical",)])
    return replace(facts, tool=random.choice(["files.write", "shop.close"]), approvals=approvals)


@move
def amount(random, facts):
    if facts.action == "release":
        return facts
    value = random.choice([0.5, 100, 100, 500]) + random.choice([-0.00001, 0, 0.00001])
    approvals = random.choice([(), (), ("large",), ("large", "larger")])
    return replace(facts, tool="shop.refund", input=facts.input | {"amount": value}, approvals=approvals)


@move
def seconds(random, facts):
    return replace(facts, cost=replace(facts.cost, simulated_seconds=around(random, 2)))


@move
def unreadable(random, facts):
    return replace(facts, unreadable=(random.choice(["url", "email", "sql", "text"]),))


@move
def shell_line(random, facts):
    if facts.action == "release":
        return facts
    near = one_or_two(random, ["/srv/a", "/srv/b", "/home", "/home/w/x"])
    files = tuple(NamedFile(path, random.random() < 0.5, 0) for path in near)
    line = {"commands": (random.choice(COMMANDS),), "unreadable": random.choice([(), ("command",)])}
    return replace(facts, tool="shell.run", files=files, paths=(), urls=(), emails=(), sql=(), **line)
