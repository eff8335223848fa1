#!/bin/sh
# Installs the MCP project's reference servers, which test_third_party_slow.py runs, into .venv-servers/. Needs npm.
set -eu
cd "$(dirname "$0")/../.."
python_packages="mcp-server-time mcp-server-git"
npm_package="@modelcontextprotocol/server-everything"

[ "$(cat .venv-servers/installed 2>/dev/null)" = "$python_packages $npm_package" ] && exit 0
"${PYTHON:-.venv/bin/python}" -m venv .venv-servers
# shellcheck disable=SC2086
.venv-servers/bin/python -m pip install --quiet --disable-pip-version-check $python_packages
npm install --prefix .venv-servers --silent --no-audit --no-fund --ignore-scripts "$npm_package"
echo "$python_packages $npm_package" > .venv-servers/installed
