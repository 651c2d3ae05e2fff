"""A pool of 100 connections to PostgreSQL: mostly small joins, now and then a large sort. They stay open."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psycopg2  # type: ignore[import-untyped, import-not-found, unused-ignore]
from load import go_idle, once_listening, random_for, scaled

SCHEMA = """
CREATE TABLE customers AS SELECT id, md5(id::text) AS name FROM generate_series(0, 1999) id;
CREATE TABLE orders AS
  SELECT id, id * 31 % 2000 AS customer, repeat(md5(id::text), 1 + id % 5) AS note FROM generate_series(0, 59999) id;
ALTER TABLE customers ADD PRIMARY KEY (id);
ALTER TABLE orders ADD PRIMARY KEY (id);
ANALYZE
"""
REPORT = """
SELECT length(json_agg(json_build_object('name', name, 'note', note) ORDER BY note)::text)
FROM orders JOIN customers ON customers.id = customer WHERE orders.id BETWEEN %s AND %s
"""


def connect() -> Any:
    attempt = partial(psycopg2.connect, host=str(Path("data").resolve()), user="bench", dbname="postgres")
    connection = once_listening(attempt, psycopg2.OperationalError)
    connection.autocommit = True
    return connection.cursor()


def session(number: int) -> int:
    random, cursor, total = random_for(number), pool[number], 0
    for _ in range(scaled(40)):
        first = random.randrange(50_000)
        cursor.execute(REPORT, [first, first + (8000 if random.random() < 0.025 else random.randrange(200))])
        total += cursor.fetchone()[0]
    return total


pool = [connect() for _ in range(100)]
pool[0].execute(SCHEMA)
with ThreadPoolExecutor(20) as clients:
    go_idle(sum(clients.map(session, range(len(pool)))))
