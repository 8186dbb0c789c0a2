import pytest

from broker.people.forms import require_bounded, schema_fault


def test_a_long_list_is_refused_only_if_its_types_are_mixed():
    require_bounded({"properties": {"size": {"enum": list(range(1000))}}})
    with pytest.raises(ValueError, match="mixed types"):
        require_bounded({"properties": {"size": {"enum": [*range(1000), "large"]}}})


def test_a_dialect_that_is_no_uri_is_a_fault_of_the_form():
    assert schema_fault({"$schema": "http://["}) == "`$schema` is not a URI"
