#!/bin/bash
# Debian package: jq
# jq: parse a large document, reshape every record and group the results.
exec /usr/bin/jq -c '
map({group, words: (.name | split(" ")), total: ([.items[].qty] | add)})
| group_by(.group) | map({group: .[0].group, total: (map(.total) | add)}) | max_by(.total)
' "$DATA/records.json"
