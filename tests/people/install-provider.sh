#!/bin/sh
# Installs an OpenID Connect provider for the tests under .tools/provider. It stands apart because it does not
# run on the Authlib that the broker uses.
set -eu

root="$(cd "$(dirname "$0")/../.." && pwd)"
"$root/.venv/bin/python" -m pip install --quiet --upgrade --target "$root/.tools/provider" \
    oidc-provider-mock==0.3.4 authlib==1.6.12 flask==3.1.3
