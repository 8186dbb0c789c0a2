from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.audit.proofs import audit_ranges, root_from_path
from broker.domain.merkle import Frontier, leaf_hash, node_hash

VECTOR = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657", "606162636465666768696a6b6c6d6e6f"]
LEAVES = [leaf_hash(bytes([n])) for n in range(200)]


def root_by_definition(leaves):
    if len(leaves) < 2:
        return leaves[0] if leaves else sha256().digest()
    split = 1
    while split * 2 < len(leaves):
        split *= 2
    return node_hash(root_by_definition(leaves[:split]), root_by_definition(leaves[split:]))


def test_the_root_of_certificate_transparencys_test_vector():
    tree = Frontier()
    tree.extend([leaf_hash(bytes.fromhex(leaf)) for leaf in VECTOR])
    assert tree.root().hex() == "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328"


@given(st.lists(st.integers(0, 40), max_size=5))
def test_batches_of_any_size_give_the_tree_of_the_definition(counts):
    batched, single = Frontier(), Frontier()
    for count in counts:
        leaves = LEAVES[batched.size : batched.size + count]
        batched = Frontier(batched.size, batched.pack())
        batched.extend(leaves)
        for leaf in leaves:
            single.extend([leaf])
    assert batched.pack() == single.pack()
    assert batched.root() == root_by_definition(LEAVES[: sum(counts)])
    for below, root in batched.subtrees().items():
        assert root == root_by_definition(LEAVES[below.start : below.stop])


def test_a_path_proves_its_own_leaf_and_no_other():
    for size in range(1, 20):
        root = root_by_definition(LEAVES[:size])
        for index in range(size):
            path = [root_by_definition(LEAVES[r.start : r.stop]) for r in audit_ranges(index, size)]
            assert root_from_path(LEAVES[index], index, size, path) == root
            assert root_from_path(LEAVES[index + 1], index, size, path) != root
            with pytest.raises(ValueError, match="path"):
                root_from_path(LEAVES[index], index, size, [*path, root])
