# shellcheck shell=bash source=../app.sh
# Forked workers that compress files for concurrent clients, across a reload.
. "$(dirname "$0")/../app.sh"
PATH=$PATH:/usr/sbin
needs nginx python3

port=$(free_port)
mkdir html
for size in 1 1000 100000; do seq "$size" >"html/$size"; done
cat >nginx.conf <<EOF
daemon off; worker_processes 2; pid nginx.pid; error_log stderr notice; events {}
http {
  access_log off; gzip on; gzip_types *; gzip_min_length 1;
  $(printf '%s_temp_path temp; ' client_body proxy fastcgi uwsgi scgi)
  server { listen 127.0.0.1:$port; }
}
EOF
serve 'start worker process' nginx -e stderr -p "$PWD" -c nginx.conf

fetch() {
  python3 - "$port" <<'EOF'
import concurrent.futures, gzip, http.client, sys, zlib

def fetch(size):
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", f"/{size}", headers={"Accept-Encoding": "gzip"})
    return zlib.crc32(gzip.decompress(connection.getresponse().read()))

print(sum(concurrent.futures.ThreadPoolExecutor(8).map(fetch, [1, 1000, 1000, 100000] * 50)))
EOF
}
fetch
kill -HUP "$server"
fetch
stop_server QUIT
