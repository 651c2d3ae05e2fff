# shellcheck shell=bash source=../app.sh
# An in-memory database that is filled, indexed, thinned and checked.
. "$(dirname "$0")/../app.sh"
needs sqlite3

"${on_heap[@]}" sqlite3 :memory: <<'EOF'
CREATE TABLE words AS WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 100000)
  SELECT i, printf('%d%.*c', i * 7919 % 10007, i % 400, 'x') AS word FROM n;
CREATE INDEX by_word ON words (word);
DELETE FROM words WHERE i % 3 = 0;
VACUUM;
SELECT i % 7, count(DISTINCT word), length(group_concat(word)) FROM words GROUP BY 1;
PRAGMA integrity_check;
EOF
