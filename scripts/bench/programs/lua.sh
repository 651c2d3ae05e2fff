#!/bin/bash
# Debian package: lua5.4
# Lua: short-lived trees and strings beside one long-lived tree; every object goes through realloc.
exec /usr/bin/lua5.4 -e '
local function tree(d)
  if d == 0 then return {} end
  return { tree(d - 1), tree(d - 1) }
end
local function count(t) return t[1] and 1 + count(t[1]) + count(t[2]) or 1 end
local kept, nodes, bytes = tree(16), 0, 0
for _ = 1, 120 do nodes = nodes + count(tree(12)) end
for line in io.lines(os.getenv("DATA") .. "/words.txt") do
  local parts = {}
  for w in line:gmatch("%a+") do parts[#parts + 1] = w:upper() .. #w end
  bytes = bytes + #table.concat(parts, ",")
end
print(count(kept), nodes, bytes)
'
