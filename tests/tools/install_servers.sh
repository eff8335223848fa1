#!/bin/sh
# Installs the MCP project's reference servers, which the slow tests run, into .venv-servers/. Needs npm.
set -eu
cd "$(dirname "$0")/../.."
python_packages="mcp-server-time mcp-server-git"
npm_packages="@modelcontextprotocol/server-everything @modelcontextprotocol/server-filesystem"

[ "$(cat .venv-servers/installed 2>/dev/null)" = "$python_packages $npm_packages" ] && exit 0
"${PYTHON:-.venv/bin/python}" -m venv .venv-servers
# shellcheck disable=SC2086
.venv-servers/bin/python -m pip install --quiet --disable-pip-version-check $python_packages
# shellcheck disable=SC2086
npm install --prefix .venv-servers --silent --no-audit --no-fund --ignore-scripts $npm_packages
echo "$python_packages $npm_packages" > .venv-servers/installed
