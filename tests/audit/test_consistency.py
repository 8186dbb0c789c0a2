import json
from base64 import b64decode, b64encode

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from broker.audit.archive import workspace_key
from broker.audit.checkpoints import SigningKey
from broker.audit.proofs import BadProof, ConsistencyProof, check_consistency, consistency_ranges
from broker.cli.main import main
from broker.domain.merkle import Frontier, leaf_hash

KEY = SigningKey("example/log", bytes(32))

# The test vectors of Certificate Transparency (github.com/transparency-dev/merkle), cut to four bytes.
PUBLISHED_LEAVES = [
    "",
    "00",
    "10",
    "2021",
    "3031",
    "40414243",
    "5051525354555657",
    bytes(range(96, 112)).hex(),
]
PUBLISHED_PROOFS = {
    (1, 1): [],
    (1, 8): ["96a296d2", "5f083f0a", "6b47aaf2"],
    (6, 8): ["0ebc5d34", "ca854ea1", "d37ee418"],
    (2, 5): ["5f083f0a", "bc1a0643"],
    (6, 7): ["0ebc5d34", "b08693ec", "d37ee418"],
}


def tree_of(leaves):
    tree = Frontier()
    tree.extend([leaf_hash(leaf) for leaf in leaves])
    return tree


def proof_of(leaves, old_size):
    roots = [tree_of(leaves[r.start : r.stop]).root() for r in consistency_ranges(old_size, len(leaves))]
    return ConsistencyProof(
        version=1,
        old_checkpoint=KEY.sign(tree_of(leaves[:old_size])),
        path=[b64encode(root).decode() for root in roots],
        checkpoint=KEY.sign(tree_of(leaves)),
    )


def subproof(m, leaves, whole):
    """RFC 6962, section 2.1.2, as it is defined there."""
    if m == len(leaves):
        return [] if whole else [leaves]
    k = 1 << (len(leaves) - 1).bit_length() - 1
    if m <= k:
        return [*subproof(m, leaves[:k], whole), leaves[k:]]
    return [*subproof(m - k, leaves[k:], False), leaves[:k]]


@pytest.mark.parametrize(("old_size", "size"), PUBLISHED_PROOFS)
def test_proofs_are_the_published_ones(old_size, size):
    proof = proof_of([bytes.fromhex(leaf) for leaf in PUBLISHED_LEAVES[:size]], old_size)
    assert [b64decode(root)[:4].hex() for root in proof.path] == PUBLISHED_PROOFS[old_size, size]
    check_consistency(proof, KEY.verifier)


def test_proofs_follow_the_definition_for_all_small_trees():
    for size in range(1, 70):
        for old_size in range(1, size + 1):
            assert consistency_ranges(old_size, size) == subproof(old_size, range(size), True)


def test_a_proof_holds_and_no_change_of_it_does():
    for size in range(1, 12):
        leaves = [bytes([n]) for n in range(size)]
        for old_size in range(1, size + 1):
            proof, other = proof_of(leaves, old_size), b64encode(bytes(32)).decode()
            assert [one.size for one in check_consistency(proof, KEY.verifier)] == [old_size, size]
            path = proof.path
            for changes in [
                {"old_checkpoint": KEY.sign(tree_of([b"forked", *leaves[1:old_size]]))},
                {"checkpoint": KEY.sign(tree_of([*leaves[:-1], b"forked"]))},
                {"old_checkpoint": KEY.sign(tree_of([*leaves, b"longer"]))},
                {"path": [*path, other]},
                *({"path": [*path[:n], other, *path[n + 1 :]]} for n in range(len(path))),
            ]:
                with pytest.raises(BadProof):
                    check_consistency(replace(proof, **changes), KEY.verifier)


def test_the_commands_prove_that_the_record_extends_a_kept_checkpoint_and_no_other(story, tmp_path):
    def audit(*arguments):
        return CliRunner().invoke(main, ["audit", *map(str, arguments), "--root", str(story.workspace.root)])

    key, kept, bodies = workspace_key(story.workspace), tmp_path / "kept", [b.encode() for b in story.bodies]
    kept.write_text(key.sign(tree_of(bodies[:3])) + key.sign(tree_of(bodies[:11])), "utf-8")
    (proof := tmp_path / "proof").write_bytes(audit("prove", "--extends", kept).stdout_bytes)
    assert json.loads(proof.read_bytes()).keys() == {"version", "old_checkpoint", "path", "checkpoint"}
    assert "record of 26 receipts extends that of 11" in audit("verify-proof", proof).stdout
    for other in (bodies[1:12], [*bodies, b"cut off"]):
        kept.write_text(key.sign(tree_of(other)), "utf-8")
        refused = audit("prove", "--extends", kept)
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert "does not extend" in refused.stderr
