#!/usr/bin/env bash
# Train for the host whose invite is in HIGHBALL_INVITE, or else in invite.txt. Extra flags go to `highball join`.
set -euo pipefail

export HIGHBALL_INVITE="${HIGHBALL_INVITE:-$(cat invite.txt)}"
exec highball join "$@"
