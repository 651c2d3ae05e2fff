#!/bin/bash
# Debian package: sqlite3
# SQLite in memory: inserts, an index, JSON functions and aggregation.
exec /usr/bin/sqlite3 -init /dev/null -batch :memory: "
CREATE TABLE t(id INTEGER PRIMARY KEY, k TEXT, doc TEXT);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 150000)
INSERT INTO t SELECT i, printf('key%05d', i * 7919 % 20011),
  json_object('a', i % 97, 'b', json_array(i, hex(i), upper(printf('%x', i * 31)))) FROM n;
CREATE INDEX t_k ON t(k);
SELECT count(*), sum(length(s)) FROM
  (SELECT group_concat(replace(json_extract(doc, '\$.b[1]'), '3', 'xy')) AS s FROM t GROUP BY k);
SELECT count(DISTINCT value) FROM t, json_each(t.doc, '\$.b') WHERE t.id % 3 = 0;
"
