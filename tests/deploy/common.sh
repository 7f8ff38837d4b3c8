# Sourced with the moejit program as $1. It puts a copy on the PATH, in a scratch folder that any user can read.
# shellcheck shell=bash
set -euo pipefail

scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
chmod a+rx "$scratch"
install -D "$1" "$scratch/bin/moejit"
PATH=$scratch/bin:$PATH
unset MOEJIT_CACHE_DIR MOEJIT_CACHE_PATH MOEJIT_CACHE_LIMIT MOEJIT_NO_COMPILE

# Takes NAME=VALUE words and a command. It runs with no home folder, no NVRTC and, for root, a user id with no account.
as_replica() {
  local stranger=()
  if ((EUID == 0)); then stranger=(setpriv --reuid 54321 --regid 54321 --clear-groups); fi
  "${stranger[@]}" env -i -C / PATH="$PATH" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}" MOEJIT_NVRTC=/absent "$@"
}

snapshot() { find "$1" -printf '%p %s %T@ %C@\n' | sort; }
