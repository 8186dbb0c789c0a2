from base64 import b64decode
from hashlib import sha256

import pytest

from broker.audit.checkpoints import (
    BadCheckpoint,
    Checkpoint,
    SigningKey,
    VerifierKey,
    read_checkpoints,
    read_verifier_key,
)
from broker.domain.errors import SetupError
from broker.domain.merkle import Frontier

KEY = SigningKey("example/log", bytes(32))
TREE = Frontier(1, bytes(range(32)))


def test_a_note_has_the_c2sp_shape():
    origin, size, root, blank, signature, end = KEY.sign(TREE).split("\n")
    dash, name, encoded = signature.split(" ")
    assert (origin, size, b64decode(root), blank, end) == ("example/log", "1", TREE.root(), "", "")
    assert (dash, name) == ("—", "example/log")
    assert b64decode(encoded)[:4] == sha256(b"example/log\n\x01" + KEY.verifier.public).digest()[:4]


def test_keys_survive_being_written():
    for seed in range(40):
        key = SigningKey("example/log", bytes([seed]) * 32)
        assert (
            SigningKey.parse(key.serialize()).verifier == VerifierKey.parse(str(key.verifier)) == key.verifier
        )


def test_a_witness_may_add_its_signature():
    witness = SigningKey("witness", bytes([1]) * 32).sign(TREE).splitlines(keepends=True)[-1]
    assert KEY.verifier.open(KEY.sign(TREE) + witness) == Checkpoint(1, TREE.root())


@pytest.mark.parametrize(
    "note",
    [
        KEY.sign(TREE).replace("\n1\n", "\n2\n"),
        KEY.sign(TREE).replace("\n1\n", "\n01\n"),
        KEY.sign(TREE).rpartition("—")[0],
        KEY.sign(TREE)[:-9] + "!\n",
        SigningKey("example/log", bytes([1]) * 32).sign(TREE),
        "",
    ],
)
def test_a_changed_or_foreign_note_is_refused(note):
    with pytest.raises(BadCheckpoint):
        KEY.verifier.open(note)


def test_kept_files_may_have_a_bom_crlf_and_several_checkpoints(tmp_path):
    kept, key = tmp_path / "kept.txt", tmp_path / "audit.vkey"
    text = KEY.sign(Frontier()) + KEY.sign(TREE) + "\n" + KEY.sign(TREE).rstrip()
    kept.write_text(text, encoding="utf-8-sig", newline="\r\n")
    key.write_text(f"{KEY.verifier}\n", encoding="utf-8-sig", newline="\r\n")
    assert [checkpoint.size for checkpoint in read_checkpoints(kept, read_verifier_key(key))] == [0, 1, 1]


@pytest.mark.parametrize("signature", ["A" * 96, "A" * 102 + "==", "A" * 91 + "="])
def test_a_file_of_several_checkpoints_may_have_any_witness_line(tmp_path, signature):
    witnessed = f"{KEY.sign(TREE)}— witness {signature}\n"
    (tmp_path / "kept").write_text(witnessed * 2 + "\n" + KEY.sign(Frontier()) + witnessed, "utf-8")
    assert [one.size for one in read_checkpoints(tmp_path / "kept", KEY.verifier)] == [1, 1, 0, 1]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"x" * 5000, KEY.serialize().encode()])
def test_what_is_not_a_verifier_key_is_refused_and_not_echoed(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(SetupError, match="cannot use the verifier key") as refused:
        read_verifier_key(tmp_path / "key")
    assert KEY.serialize()[-20:-1] not in str(refused.value)
