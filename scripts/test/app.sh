# shellcheck shell=bash
# Sourced by each script in apps/, which runs in an empty folder and prints only what must not vary.
set -euo pipefail

# The prefix for the program under test. kerf's statistics on stderr show that it was loaded.
on_heap=(env "LD_PRELOAD=$LIBRARY" KERF_STATS=1)

needs() {
  local program
  for program; do
    command -v "$program" >/dev/null || { echo "$program is not installed" >&2 && exit 77; }
  done
}

free_port() {
  python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# serve READY COMMAND...: starts a server, and waits until its log says that the port is its own.
serve() {
  local ready=$1
  shift
  "${on_heap[@]}" "$@" >server.log 2>&1 &
  server=$!
  trap 'kill "$server" 2>/dev/null; cat server.log >&2' EXIT
  for _ in {1..600}; do
    grep -qs "$ready" server.log && return
    kill -0 "$server"
    sleep 0.05
  done
  return 1
}

# stop_server SIGNAL: requires a clean exit, and no process of the server to have died on the way.
stop_server() {
  kill "-$1" "$server"
  wait "$server"
  trap - EXIT
  cat server.log >&2
  ! grep -E '(by|on) signal' server.log
}
