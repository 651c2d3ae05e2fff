# shellcheck shell=bash source=../app.sh
# pgbench's transactions, after which the books must balance.
. "$(dirname "$0")/../app.sh"
PATH=$PATH:$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
needs initdb postgres pgbench psql python3

unprivileged=()
[[ $EUID != 0 ]] || { chown nobody . && unprivileged=(setpriv --reuid nobody --regid nogroup --clear-groups); }
export PGHOST=127.0.0.1 PGUSER=test PGDATABASE=postgres LC_ALL=C
PGPORT=$(free_port) && export PGPORT
"${on_heap[@]}" "${unprivileged[@]}" initdb --no-sync --auth trust --username test data >&2
serve 'ready to accept' "${unprivileged[@]}" postgres -D data -h 127.0.0.1 -k '' -F

"${on_heap[@]}" pgbench --quiet --initialize --scale 2
"${on_heap[@]}" pgbench --client 8 --jobs 2 --transactions 500 --random-seed 1 | grep 'actually processed'
psql --no-psqlrc --tuples-only --command "
  SELECT (SELECT sum(abalance) FROM pgbench_accounts) = (SELECT sum(delta) FROM pgbench_history),
         (SELECT md5(string_agg(aid::text, ',' ORDER BY aid::text)) FROM pgbench_accounts)"
stop_server INT
