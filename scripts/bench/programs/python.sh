#!/bin/bash
# Debian package: python3
# CPython with its own small-object allocator off: a JSON round trip and an inverted index.
export PYTHONMALLOC=malloc PYTHONHASHSEED=0
exec /usr/bin/python3 -S -c '
import json, sys, zlib
records = json.load(open(sys.argv[1]))
index = {}
for r in records:
    for tag in r["tags"]:
        index.setdefault(tag.upper(), []).append((r["id"], r["name"].split()))
out = json.dumps(sorted(index.items()))
print(len(index), zlib.crc32(out.encode()))
' "$DATA/records.json"
