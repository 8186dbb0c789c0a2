"""Random conditions over all of Cedar that the schema admits, and calls at the edges of their literals."""

import json

from broker.domain.tools import Catalog
from broker.policy.schema import actions_of
from tests.policy.helpers import INTEGER, NUMBER, TEXT, tool

MAX = 2**63 - 1
ROW = {"type": "object", "properties": {"k": TEXT, "v": INTEGER}, "required": ["k", "v"]}
FIELDS = {"n": INTEGER, "m": INTEGER, "d": NUMBER, "s": TEXT, "t": TEXT, "b": {"type": "boolean"}}
FIELDS |= {
    name: {"type": "array", "items": item}
    for name, item in {"tags": TEXT, "more": TEXT, "nums": INTEGER, "rows": ROW}.items()
}
OPTIONAL = {"o": {"type": "object", "properties": {"x": INTEGER}}, "url": TEXT}
PROBE = tool("experiments.probe", FIELDS | OPTIONAL, FIELDS, urls=("url",), writes=True)
CATALOG = Catalog(tools=(PROBE, tool("shop.list", discloses=True)))
ACTIONS = actions_of(CATALOG)
SCOPE = '== Action::"experiments.probe"'

LONGS = [0, 1, -1, 2, 7, -7, MAX, -MAX - 1, MAX - 1, 2**32]
DECIMALS = [0.0, 0.5, 0.5001, -0.5, 100.0]
TEXTS = ["", "a", "ab", "aba", "b*", "é"]
TIMES = ["2030-01-07T00:00:00Z", "2030-01-06T23:59:59.999Z", "2030-01-07T12:00:00Z", "1970-01-01T00:00:00Z"]
HOSTS = [
    "10.0.0.0",
    "10.255.255.255",
    "11.0.0.0",
    "127.0.0.1",
    "224.0.0.1",
    "[::1]",
    "[ff02::1]",
    "[::a00:0]",
]

LEAVES = {
    "long": ["I.n", "I.n", "I.m", "context.used.tool_calls", *(f"({each})" for each in LONGS)],
    "decimal": ["I.d", "I.d", *(f'decimal("{each}")' for each in DECIMALS)],
    "text": ["I.s", "I.s", "I.t", "principal.name", "context.tool", *(f'"{each}"' for each in TEXTS)],
    "time": [
        *["context.now"] * 3,
        *(f'datetime("{each}")' for each in (*TIMES, "1969-12-31", "2030-01-07T13:00:00+0100")),
    ],
    "span": [f'duration("{each}")' for each in ("0ms", "12h", "-1ms", "-1d2h", "90m", f"{MAX}ms")],
    "texts": ["I.tags", "I.more", "context.seen"],
    "longs": ["I.nums"],
    "rows": ["I.rows"],
    "row": ['{k: "a", v: 1}'],
    "net": [
        f'ip("{each}")' for each in ("10.0.0.0/8", "10.0.0.0", "127.0.0.1/7", "::/0", "::1", "10.0.0.1/8")
    ],
    "client": ["principal", 'Client::"client"', 'Client::"other"'],
    "action": ["action", 'Action::"shop.list"', 'Action::"writes"', 'Action::"discloses"'],
    "bool": [
        *("I.b", "context.present", "I has o", "I has o.x", "context has url", "context has user"),
        *("resource is Task", "resource has task", 'resource in Task::"a"', 'resource == Task::"a"'),
        'resource is Record in [Task::"a", Task::"ab"]',
    ],
}
ORDER = ["<", "<=", ">", ">=", "==", "!="]
PATTERNS = ["a*", "*a", "*", "a*a", "*b*", r"b\*", "ab", "*é", "*.*"]
FORMS = {
    "long": [
        *("(<long> + <long>)", "(<long> - <long>)", "(<long> * 7)", "(I.n * <long>)", "(-<long>)", "<row>.v"),
        *(f"<span>.to{unit}()" for unit in ("Days", "Hours", "Minutes", "Seconds", "Milliseconds")),
        "(if I has o.x then I.o.x else <long>)",
    ],
    "text": ["<row>.k", "(if resource has task then resource.task else <text>)", "<client>.name"],
    "time": ["<time>.offset(<span>)", "<time>.toDate()"],
    "span": ["<time>.toTime()", "<time>.durationSince(<time>)"],
    "texts": ["[<text>]", "[<text>, <text>]"],
    "longs": ["[<long>, <long>]"],
    "rows": ["[<row>]"],
    "row": ["{k: <text>, v: <long>}"],
    "net": ["(if context has url.ip then context.url.ip else <net>)"] * 3,
    "bool": [
        *("(<bool> && <bool>)", "(<bool> || <bool>)", "(!<bool>)") * 4,
        *(f"(<{kind}> {sign} <{kind}>)" for kind in ("long", "long", "time", "span") for sign in ORDER),
        *(f"<decimal>.{way}Than{end}(<decimal>)" for way in ("less", "greater") for end in ("", "OrEqual")),
        *(f"(<{kind}> == <{kind}>)" for kind in LEAVES),
        *(f'(<text> like "{pattern}")' for pattern in PATTERNS),
        *(f"<{kind}s>.contains(<{kind}>)" for kind in ("text", "long", "row")),
        *(
            f"<{kind}>.contains{how}(<{kind}>)"
            for kind in ("texts", "longs", "rows")
            for how in ("All", "Any")
        ),
        *(
            f"<net>.{test}"
            for test in ("isInRange(<net>)", "isIpv4()", "isIpv6()", "isLoopback()", "isMulticast()")
        ),
        *("<texts>.isEmpty()", "[<texts>].contains(<texts>)", "(<action> in <action>)", "<client>.read_only"),
        *(
            "(<client> in [<client>, <client>])",
            "(<action> in [<action>, <action>])",
            "<net>.isInRange(<net>)",
        ),
    ],
}


def expression(random, kind="bool", depth=3, form=None):
    if not form and (depth == 0 or (kind != "bool" and random.random() < 0.5)):
        return (
            random.choice(LEAVES[kind]).replace("I.", "context.input.").replace("I has", "context.input has")
        )
    form = form or random.choice([*FORMS.get(kind, ()), f"(if <bool> then <{kind}> else <{kind}>)"])
    form = form.replace("I.", "context.input.").replace("I has", "context.input has")
    while found := [name for name in LEAVES if f"<{name}>" in form]:
        inner = expression(random, found[0], depth - 1)
        form = form.replace(f"<{found[0]}>", f"({inner})" if found[0] == "bool" else inner, 1)
    return form


def call(random):
    """A policy test's fields, and the condition that only calls with these facts meet."""
    some = lambda pool: random.sample(pool, random.randrange(3))  # noqa: E731
    arguments = {"n": random.choice(LONGS), "m": random.choice(LONGS), "b": random.random() < 0.5}
    arguments |= {"s": random.choice(TEXTS), "t": random.choice(TEXTS), "nums": some(LONGS[:4])}
    arguments |= {"tags": some(TEXTS[:4]), "more": some(TEXTS[:4])}
    pins = [f"context.input.{name} == {_literal(value)}" for name, value in arguments.items()]
    arguments["d"] = random.choice(DECIMALS)
    arguments["rows"] = some([{"k": "a", "v": 1}, {"k": "a", "v": 0}, {"k": "", "v": 1}])
    pins += [
        f'context.input.d == decimal("{arguments["d"]}")',
        f"context.input.rows == {_literal(arguments['rows'])}",
    ]
    if (optional := random.choice([None, {}, {"x": 7}])) is not None:
        arguments["o"] = optional
    pins.append(
        "!(context.input has o)"
        if optional is None
        else f"context.input has o && context.input.o == {_literal(optional)}"
    )
    if host := random.choice([None, "example.com", *HOSTS]):
        arguments["url"] = f"https://{host}/"
    ip = f'context has url.ip && context.url.ip == ip("{(host or "").strip("[]")}")'
    pins.append(
        {None: "!(context has url)", "example.com": "context has url && !(context.url has ip)"}.get(host, ip)
    )
    table = {"tool": PROBE.id, "arguments": arguments, "now": random.choice(TIMES), "seen": some(TEXTS[:4])}
    client = {
        "id": random.choice(["client", "other"]),
        "name": random.choice(TEXTS),
        "read_only": random.random() < 0.3,
    }
    table |= {
        "client": client,
        "present": random.random() < 0.7,
        "used": {"tool_calls": random.choice([0, 1, 7])},
    }
    pins += [
        f'context.now == datetime("{table["now"]}") && context.seen == {_literal(table["seen"])}',
        f'principal == Client::"{client["id"]}" && principal.name == "{client["name"]}"',
        f"principal.read_only == {_literal(client['read_only'])}",
        f"context.present == {_literal(table['present'])}",
        f"context.used.tool_calls == {table['used']['tool_calls']}",
    ]
    for choices in (_USERS, _RESOURCES):
        fields, pin = random.choice(choices)
        table |= fields
        pins.append(pin)
    return table, " && ".join(f"({pin})" for pin in pins)


_USERS = [({}, "!(context has user)"), ({"user": "ada"}, "context has user")]
_RESOURCES = [
    ({}, "resource is Workspace"),
    ({"task": "a"}, 'resource == Task::"a"'),
    ({"task": "b*"}, 'resource == Task::"b*"'),
    ({"record": {}}, "resource is Record && !(resource has task)"),
    ({"record": {}, "task": "a"}, 'resource is Record && resource has task && resource.task == "a"'),
    ({"session": {}}, "resource is Session"),
]


def _literal(value):
    return json.dumps(value, ensure_ascii=False)
