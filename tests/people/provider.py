"""`oidc-provider-mock` on loopback, behind a layer that tests make fail. See install-provider.sh."""

import json
import os
import secrets
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

INSTALLED = Path(__file__).parents[2] / ".tools/provider"
SERVE = """
import logging, oidc_provider_mock, werkzeug.serving
logging.disable()
app = oidc_provider_mock.app(require_nonce=True)
server = werkzeug.serving.make_server("127.0.0.1", 0, app, threaded=True)
print(server.server_port, flush=True)
server.serve_forever()
"""


@contextmanager
def loopback_server(answer, tls=None):
    """`answer` takes a request and its body, and gives an `httpx2.Response`. This gives the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            response = answer(self, self.rfile.read(int(self.headers.get("content-length", 0))))
            self.send_response(response.status_code)
            for name in response.headers.keys() & {"content-type", "location"}:
                self.send_header(name, response.headers[name])
            self.send_header("content-length", str(len(response.content)))
            self.end_headers()
            self.wfile.write(response.content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Provider:
    def __init__(self, http):
        self._http, self._key = http, rsa.generate_private_key(65537, 2048)
        self.reset()

    def reset(self):
        self.asked, self.fails_with, self.edit_tokens = [], None, None

    def answer(self, request, body):
        self.asked.append(request.path)
        self.last_body = body.decode()
        if self.fails_with:
            return self.fails_with
        response = self._http.request(
            request.command, request.path, headers=request.headers.items(), content=body
        )
        if request.path == "/jwks":
            own = json.loads(jwt.algorithms.RSAAlgorithm.to_jwk(self._key.public_key())) | {"kid": "test"}
            return httpx2.Response(200, json={"keys": [*response.json()["keys"], own]})
        if request.path == "/oauth2/token" and self.edit_tokens:
            return httpx2.Response(response.status_code, json=self.edit_tokens(response.json()))
        return response

    def signed(self, claims):
        """With a further key, which the provider is made to publish."""
        return jwt.encode(claims, self._key, "RS256", {"kid": "test"})

    def knows(self, subject, *groups, **claims):
        self._http.put(f"/users/{subject}", json={"preferred_username": subject, "groups": groups} | claims)
        return subject

    def someone(self, *groups):
        return self.knows(f"u{secrets.token_hex(4)}", *groups)

    def removes(self, subject):
        self._http.post(f"/users/{subject}/revoke-tokens")

    def config(self, more=""):
        secret = 'client_secret = { file = "../client-secret" }'
        return f'[sign_in]\nissuer = "{self.url}"\nclient_id = "broker"\n{secret}\n{more}\n'


@contextmanager
def running_provider():
    if not INSTALLED.exists() and os.environ.get("CI") != "true":
        pytest.skip("run tests/people/install-provider.sh")
    command = [sys.executable, "-S", "-W", "ignore", "-c", SERVE]
    with subprocess.Popen(command, env={"PYTHONPATH": str(INSTALLED)}, stdout=subprocess.PIPE) as process:
        try:
            address = f"http://127.0.0.1:{int(process.stdout.readline())}"
            with httpx2.Client(base_url=address, trust_env=False, timeout=60) as http:
                provider = Provider(http)
                with loopback_server(provider.answer) as port:
                    provider.url = f"http://127.0.0.1:{port}"
                    yield provider
        finally:
            process.kill()
