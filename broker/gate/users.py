"""Signed user contexts: how a front end that the owner trusts says whom a call is for."""

from collections.abc import Mapping
from typing import Annotated, Any

import jwt
import msgspec

from broker.domain.errors import Refusal, SetupError, quoted
from broker.domain.grants import User

_CLOCK_SKEW_S = 5
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class _Claims(msgspec.Struct):
    sub: _Name
    iat: float
    exp: float
    tenant: Annotated[str, msgspec.Meta(max_length=256)] = ""
    groups: Annotated[tuple[_Name, ...], msgspec.Meta(max_length=256)] = ()


class FrontEnds:
    def __init__(self, keys: Mapping[str, tuple[str, str]], longest_s: int) -> None:
        """`keys` holds each issuer's algorithm and key. A token never chooses its own algorithm."""
        self._longest_s = longest_s
        self._keys: dict[str, tuple[str, Any]] = {}
        for issuer, (algorithm, key) in keys.items():
            try:
                if algorithm == "HS256" and len(key) < 32:
                    raise ValueError("a shared secret needs 32 characters or more")
                if "PRIVATE KEY" in key:
                    raise ValueError("it is a private key; give the public one")
                self._keys[issuer] = algorithm, jwt.get_algorithm_by_name(algorithm).prepare_key(key)
            except (jwt.PyJWTError, ValueError, TypeError) as error:
                message = f"the key of the front end {quoted(issuer)} does not suit {algorithm}: {error}"
                raise SetupError("invalid_config", message) from None

    @property
    def keys(self) -> dict[str, Any]:
        """Each a public key, or the bytes of a shared secret."""
        return {issuer: key for issuer, (_, key) in self._keys.items()}

    def user(self, token: str, client_id: str, *, may_have_expired: bool = False) -> User:
        """The token must be addressed to this very client, so another client's is of no use."""
        try:
            issuer = jwt.decode(token, options={"verify_signature": False}).get("iss")
            if not isinstance(issuer, str) or issuer not in self._keys:
                raise _refused("its `iss` is not a front end in broker.toml")
            algorithm, key = self._keys[issuer]
            payload = jwt.decode(
                token,
                key,
                algorithms=[algorithm],
                audience=client_id,
                leeway=_CLOCK_SKEW_S,
                options={"strict_aud": True, "verify_exp": not may_have_expired},
            )
            claims = msgspec.convert(payload, _Claims)
        except (jwt.PyJWTError, msgspec.ValidationError, RecursionError) as error:
            raise _refused(str(error)) from None
        if not claims.exp - claims.iat <= self._longest_s:
            raise _refused(f"it lasts longer than {self._longest_s} seconds")
        return User(id=claims.sub, tenant=claims.tenant, groups=claims.groups)


def _refused(reason: str) -> Refusal:
    return Refusal(
        "unauthenticated",
        f"the user context is not valid: {reason}",
        "get a fresh one from the front end, with this client's id as `aud`",
    )
