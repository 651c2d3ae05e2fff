# shellcheck shell=bash source=../app.sh
# A benchmark, a snapshot by fork, and a digest of the data before and after reloading it.
. "$(dirname "$0")/../app.sh"
needs redis-server redis-benchmark redis-cli python3

port=$(free_port)
serve 'Ready to accept' redis-server --bind 127.0.0.1 --port "$port" --save '' --enable-debug-command local
ask() { redis-cli -h 127.0.0.1 -p "$port" "$@"; }

redis-benchmark -h 127.0.0.1 -p "$port" -q -n 50000 -P 16 -r 20000 -d 300 -t set,get,lpush,lpop,sadd,hset,zadd,mset >&2
ask flushall async
ask debug populate 100000 key 400
ask bgsave
while ask info persistence | grep 'rdb_bgsave_in_progress:1' >/dev/null; do sleep 0.1; done
ask debug digest
ask debug reload nosave
ask debug digest
stop_server TERM

# Redis is linked to jemalloc, and exits with its data still allocated.
[[ -z $LIBRARY ]] || (($(grep -oP '^kerf: \K\d+(?= bytes live)' server.log | tail -n 1) >= 40000000))
