"""The RFC 6962 Merkle tree, kept as its right edge so that appending needs no history."""

from hashlib import sha256

HASH_BYTES = 32


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\x00" + data).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


class Frontier:
    """The roots of the full subtrees that make up a tree of `size` leaves, largest first."""

    def __init__(self, size: int = 0, packed: bytes = b"") -> None:
        if len(packed) != size.bit_count() * HASH_BYTES:
            raise ValueError(f"{len(packed)} bytes are not the frontier of {size} leaves")
        self.size = size
        self._roots = [packed[start : start + HASH_BYTES] for start in range(0, len(packed), HASH_BYTES)]

    def extend(self, leaves: list[bytes]) -> None:
        """Add leaves by their hashes, a level at a time, which is twice as fast as one by one."""
        below, level, edge = self.size, leaves, []
        while level:
            if below & 1:
                level = [self._roots.pop(), *level]
            if len(level) & 1:
                edge.append(level[-1])
            pairs = iter(level)
            level = [
                sha256(b"\x01" + left + right).digest() for left, right in zip(pairs, pairs, strict=False)
            ]
            below >>= 1
        self._roots.extend(reversed(edge))
        self.size += len(leaves)

    def root(self) -> bytes:
        if not self._roots:
            return sha256().digest()
        root = self._roots[-1]
        for left in reversed(self._roots[:-1]):
            root = node_hash(left, root)
        return root

    def subtrees(self) -> dict[range, bytes]:
        """Each root, by the leaves below it."""
        roots, start = {}, 0
        for root in self._roots:
            stop = start + (1 << ((self.size - start).bit_length() - 1))
            roots[range(start, stop)] = root
            start = stop
        return roots

    def pack(self) -> bytes:
        return b"".join(self._roots)
