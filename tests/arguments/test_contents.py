import random
import subprocess
import sys
from email.headerregistry import HeaderRegistry
from urllib.parse import urlsplit

import cedarpy
import pytest

from broker.arguments.contents import read_contents
from broker.domain.facts import Contents, Email, Url
from broker.domain.tools import ToolSpec
from broker.gate.tool import Tool

SPEC = ToolSpec(id="a.b", description="", input_schema={}, urls=("url", "hook.url"), emails=("to", "cc"))


@pytest.mark.parametrize(
    ("given", "url", "sent"),
    [
        ("HTTPS://EXAMPLE.com./a/../b?q", Url("https", "example.com", 443, "/b"), "https://example.com./b?q"),
        ("https://a.test\\@b.test/", Url("https", "a.test", 443, "/@b.test/"), "https://a.test/@b.test/"),
        ("http://a.test@b.test:81", Url("http", "b.test", 81, "/"), "http://a.test@b.test:81/"),
        (" http://bü.test/%61\n", Url("http", "xn--b-eha.test", 80, "/a"), "http://xn--b-eha.test/a"),
        ("http://0x7f.1/", Url("http", "127.0.0.1", 80, "/", "127.0.0.1"), "http://127.0.0.1/"),
        ("redis://0x7f.1", Url("redis", "127.0.0.1", 0, "", "127.0.0.1"), "redis://127.0.0.1"),
        ("ws://[0::1]", Url("ws", "[::1]", 80, "/", "::1"), "ws://[::1]/"),
        ("ws://[::ffff:10.0.0.1]", Url("ws", "[::ffff:a00:1]", 80, "/", "10.0.0.1"), "ws://[::ffff:a00:1]/"),
        ("ws://[::10.0.0.1]", Url("ws", "[::a00:1]", 80, "/", "::a00:1"), "ws://[::a00:1]/"),
    ],
)
def test_the_tool_is_sent_the_url_that_rules_read(given, url, sent):
    arguments = {"url": given, "hook": {"url": [given]}}
    assert read_contents(arguments, SPEC) == Contents(urls=(url,))
    assert arguments == {"url": sent, "hook": {"url": [sent]}}
    if url.ip:
        rule = f'permit (principal, action, resource) when {{ ip("{url.ip}") == ip("{url.ip}") }};'
        request = {"principal": 'A::"a"', "action": 'Action::"a"', "resource": 'A::"a"', "context": {}}
        assert cedarpy.is_authorized(request, rule, []).allowed


@pytest.mark.parametrize(
    "given",
    [
        *["", "example.com", "//example.com", "example.com:80/", "file:///etc/passwd", "data:,x", 5, [5]],
        *["http://a.test;.b.test", "http://{a,b}.test", "http://a.test..", "http://\ud800"],
        *["http://a.test/a/..%2fb", "http://a.test/a/..;/b", "http://a.test/%%36%31"],
        pytest.param("http://a.test/" + "a" * 70_000, id="long"),
        pytest.param(["http://a.test"] * 101, id="many"),
    ],
)
def test_a_doubtful_url_is_unreadable_and_left_alone(given):
    arguments = {"url": given, "to": "a@b.test"}
    assert read_contents(arguments, SPEC) == Contents(
        emails=(Email("a@b.test", "b.test"),), unreadable=("url",)
    )
    assert arguments["url"] == given


def test_another_parser_finds_the_same_host_in_what_is_sent():
    chance, read = random.Random(1), 0
    pieces = ["a.test", "B.test", "0x7f.1", "[::1]", "%2e", "%40", "ü", "81", *"@\\/:#?\t ;."]
    for _ in range(4000):
        scheme = chance.choice(["http://", "https:", "ssh://"])
        arguments = {"url": scheme + "".join(chance.choices(pieces, k=chance.randint(1, 5)))}
        for url in read_contents(arguments, SPEC).urls:
            if "%5B" not in arguments["url"]:
                other, read = urlsplit(arguments["url"]), read + 1
                assert (other.hostname.removesuffix("."), other.path) == (url.host.strip("[]"), url.path)
                assert read_contents(dict(arguments), SPEC).urls == (url,)
    assert 500 < read < 3500


def test_names_and_several_addresses_are_read():
    arguments = {"to": '"Doe, J." <J.Doe+x@Example.COM>, Zoë O\'B <z@bü.test>,', "cc": ["", " a@b.test "]}
    assert read_contents(arguments, SPEC).emails == (
        Email("j.doe+x@example.com", "example.com"),
        Email("z@xn--b-eha.test", "xn--b-eha.test"),
        Email("a@b.test", "b.test"),
    )


@pytest.mark.parametrize(
    "given",
    [
        *[
            "a@b.test\nBcc: c@d.test",
            "a@b.test@c.test",
            "<@b.test:a@c.test>",
            "a%b.test@c.test",
            "b!a@c.test",
        ],
        *['"a@b.test"@c.test', "a@b.test <a@c.test>", '"a@b.test" <a@c.test>', "a@b.test(@c.test)", "a"],
        *["a@b.test; c@d.test", "a@b.test c@d.test", "all: a@b.test;", "=?utf-8?q?a=40b?=@c.test"],
        *["a@[10.0.0.1]", "a@faß.test", "ü@b.test", "a\uff20b.test <a@c.test>", "|sh@b.test", "a@b.test."],
        pytest.param("a@b.test," * 101, id="many"),
        pytest.param("a" * 20_000 + " <a@b.test>", id="long"),
    ],
)
def test_a_doubtful_address_is_unreadable(given):
    assert read_contents({"to": given, "cc": "a@b.test"}, SPEC) == Contents(unreadable=("email",))


def test_another_parser_finds_the_same_recipients():
    chance, read = random.Random(1), 0
    pieces = ["a@b.test", "<c@d.test>", ", ", "Jo "] * 4 + list('"<>,@()\\:;. ')
    for _ in range(4000):
        header = "".join(chance.choices(pieces, k=chance.randint(1, 5)))
        if emails := read_contents({"to": header}, SPEC).emails:
            other, read = HeaderRegistry()("to", header).addresses, read + 1
            assert {address.addr_spec.lower() for address in other} == {email.address for email in emails}
    assert 200 < read < 3500


def test_a_tool_that_declares_none_keeps_the_definition_of_the_first_release():
    schema = {"type": "object", "properties": {"p": {"type": "string"}}}

    def definition(**declared):
        spec = ToolSpec(id="a.b", description="d", input_schema=schema, paths=("p",), **declared)
        return Tool(spec=spec, parse=None, origin={"url": "u"}).definition

    assert definition() == "b7aa862e18ff84715abe23d62fe33432"
    assert (
        len({definition(), definition(urls=("p",)), definition(emails=("p",)), definition(sql={"p": "x"})})
        == 4
    )


def test_a_parser_is_imported_when_a_tool_declares_its_kind():
    code = """if True:
        import sys, broker.upstream.tools
        from broker.plugin import Fields, tool
        class Query(Fields):
            text: str
        def run(arguments: Query) -> Query: ...
        for declared in {}, {"urls": ("text",)}, {"sql": {"text": "mysql"}}:
            tool("a.b", **declared)(run)
            print(*sorted({"ada_url", "sqlglot", "sqlglot.dialects.mysql"} & sys.modules.keys()))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["", "ada_url", "ada_url sqlglot sqlglot.dialects.mysql"]
