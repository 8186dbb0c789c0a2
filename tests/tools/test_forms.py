import pytest

from broker.tools.forms import require_bounded


def test_a_long_list_is_refused_only_if_its_types_are_mixed():
    require_bounded({"properties": {"size": {"enum": list(range(1000))}}})
    with pytest.raises(ValueError, match="mixed types"):
        require_bounded({"properties": {"size": {"enum": [*range(1000), "large"]}}})
