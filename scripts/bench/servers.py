"""The real services: how each is started and loaded. The programs that they run are in services/."""

import os
from collections.abc import Callable
from pathlib import Path

from toolchain import HERE, compiled, fail, require
from watching import Service

SOURCES = HERE / "services"
# Debian's, which sees Debian's packages.
PYTHON = "/usr/bin/python3"


def python(script: str, load: list[str]) -> list[str]:
    return [PYTHON, str(SOURCES / script), *load]


def require_module(module: str, package: str) -> None:
    require(f"/usr/lib/python3/dist-packages/{module}", package)


def gunicorn(load: list[str]) -> Service:
    require("gunicorn", "gunicorn")
    require_module("flask", "python3-flask")
    options = ["--preload", "--workers=12", "--bind=unix:shop.sock", f"--pythonpath={SOURCES}"]
    return Service(["gunicorn", *options, "shop:app"], python("shop_client.py", load))


def jvm(load: list[str]) -> Service:
    require("javac", "default-jdk-headless")
    # The Java heap is not malloc's, so it is made the same size in every run.
    heap = ["-Xms96m", "-Xmx96m", "-XX:+AlwaysPreTouch", "-XX:MaxDirectMemorySize=128m"]
    return Service(["java", *heap, "Gateway", *load], setup=["javac", "-d", ".", str(SOURCES / "Gateway.java")])


def pillow(load: list[str]) -> Service:
    require_module("PIL", "python3-pil")
    return Service(python("thumbnails.py", load))


def postgres(load: list[str]) -> Service:
    require_module("psycopg2", "python3-psycopg2")
    if not (programs := max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)):
        fail("initdb is missing: install the package postgresql, or choose other workloads")
    initdb = [str(programs), "--pgdata=data", "--username=bench", "--auth=trust", "--no-sync", "--locale=C"]
    settings = ["listen_addresses=", "fsync=off", "shared_buffers=32MB", "max_connections=110", "autovacuum=off"]
    # The socket goes into the data folder.
    server = [str(programs.with_name("postgres")), "-D", "data", "-k", ".", *(f"--{line}" for line in settings)]
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        initdb, server = ["sh", "-c", 'chown nobody . && exec "$@"', "sh", *nobody, *initdb], [*nobody, *server]
    return Service(server, python("postgres_client.py", load), initdb)


def redis(load: list[str]) -> Service:
    require("redis-server", "redis-server")
    server = ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
    return Service(server, python("redis_client.py", load))


def rocksdb(load: list[str]) -> Service:
    require("/usr/include/rocksdb/c.h", "librocksdb-dev")
    return Service([compiled(SOURCES / "store.c", "-lrocksdb"), "store", *load])


def ruby(load: list[str]) -> Service:
    require("ruby", "ruby")
    return Service(["ruby", str(SOURCES / "mailer.rb"), *load])


# Each takes the seed and the length, as the arguments of whatever makes its load.
SERVICES: dict[str, Callable[[list[str]], Service]] = {
    "gunicorn": gunicorn,
    "jvm": jvm,
    "pillow": pillow,
    "postgres": postgres,
    "redis": redis,
    "rocksdb": rocksdb,
    "ruby-jobs": ruby,
}
