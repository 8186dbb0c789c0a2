#!/bin/sh
# Installs the real coding agents that the tests run against a scripted model, under .tools/clients.
set -eu
cd "$(dirname "$0")/../.."

# Each is one native program, in a package for this platform, so their launchers and scripts are not needed.
npm install --prefix .tools/clients --no-package-lock --no-audit --no-fund --ignore-scripts --save-exact \
    --loglevel error @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3
