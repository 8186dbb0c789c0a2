import pytest

from broker.people.forms import check, schema_fault


def test_a_person_learns_of_several_mistakes_at_once():
    form = {"properties": {"size": {"enum": list("abcde")}, "mail": {"format": "email"}}, "required": ["day"]}
    faults = check(form, {"size": "x", "mail": "y"}).faults
    assert [f"${fault.place}: {fault.message}" for fault in faults] == [
        "$.size: 'x' is not one of ['a', 'b', 'c', 'd', 'e']",
        '$.mail: "y" is not a "email"',
        '$: "day" is a required property',
    ]


def test_a_fault_of_the_form_is_named_with_its_place():
    assert schema_fault({"properties": {"a": {"minimum": "1"}}}).startswith("$.properties.a.minimum: ")


@pytest.mark.parametrize("target", [3, {"properties": 3}, {"type": 3}, {"pattern": 3}, {"$ref": "#/gone"}])
def test_a_form_that_refers_to_no_schema_is_unusable(target):
    assert not check({"$ref": "#/x", "x": target}, {"a": 1}).usable
