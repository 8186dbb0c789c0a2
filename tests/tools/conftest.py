from tests.gate.conftest import anyio_backend, local

__all__ = ["anyio_backend", "local"]
