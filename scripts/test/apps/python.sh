# shellcheck shell=bash source=../app.sh
# Objects on malloc, threads, a fork pool, and ctypes calling libc's own free.
. "$(dirname "$0")/../app.sh"
needs python3

PYTHONMALLOC=malloc "${on_heap[@]}" python3 - <<'EOF'
import concurrent.futures, ctypes, hashlib, json, multiprocessing, zlib

def digest(seed):
    table = {str(n * seed): [n, "x" * (n % 900), {"n": n}] for n in range(20000)}
    return hashlib.sha256(zlib.compress(json.dumps(json.loads(json.dumps(table))).encode(), 1)).hexdigest()

with concurrent.futures.ThreadPoolExecutor(4) as threads, multiprocessing.get_context("fork").Pool(2) as processes:
    print(list(threads.map(digest, range(1, 5))), processes.map(digest, range(5, 9)))

libc = ctypes.CDLL("libc.so.6")
libc.strdup.restype = ctypes.c_void_p
for size in 10, 5000, 5000000:
    libc.free(ctypes.c_void_p(libc.strdup(b"x" * size)))
EOF
