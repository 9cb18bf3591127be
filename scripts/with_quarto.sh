#!/usr/bin/env bash
# Runs a command with Quarto on the PATH: the one that is there, or else conda-forge's, installed into the checkout.
set -euo pipefail
if command -v quarto >/dev/null; then
  exec "$@"
fi
if ! command -v micromamba >/dev/null; then
  echo "Building the site needs Quarto. Install it, or install micromamba so that this script can fetch it." >&2
  exit 1
fi
prefix="$(cd "$(dirname "$0")/.." && pwd)/.quarto-env"
[ -x "$prefix/bin/quarto" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge quarto
exec micromamba run --prefix "$prefix" "$@"
