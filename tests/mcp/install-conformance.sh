#!/bin/sh
# Installs the official MCP conformance suite under .tools/conformance, with a Node that can run it.
set -eu

suite=0.2.0-alpha.12
node_major=22
tools="$(cd "$(dirname "$0")/../.." && pwd)/.tools"

recent() {
    "$1" -e "process.exit(parseInt(process.versions.node) >= $node_major ? 0 : 1)" 2>/dev/null
}

if ! recent "$tools/node/bin/node" && ! recent node; then
    if ! command -v micromamba >/dev/null; then
        echo "error: the conformance suite needs Node $node_major or later; install it, or micromamba" >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$tools/node" --channel conda-forge "nodejs=$node_major.22"
fi

PATH="$tools/node/bin:$PATH"
mkdir -p "$tools/conformance"
npm install --prefix "$tools/conformance" --save-exact --no-package-lock --ignore-scripts \
    --no-audit --no-fund --loglevel error "@modelcontextprotocol/conformance@$suite"
