# shellcheck shell=bash source=../app.sh
# Trees and growing strings under the collector, all through realloc.
. "$(dirname "$0")/../app.sh"
needs lua5.4

"${on_heap[@]}" lua5.4 - <<'EOF'
local function tree(depth) return depth == 0 and {} or {tree(depth - 1), tree(depth - 1)} end
local function count(node) return 1 + (node[1] and count(node[1]) + count(node[2]) or 0) end
local parts = {}
for n = 1, 20000 do parts[n] = string.rep(n, n % 70) .. count(tree(n % 8)) end
table.sort(parts)
local text, sum = table.concat(parts), 0
for at = 1, #text do sum = (sum * 31 + text:byte(at)) % 1000000007 end
print(#text, sum)
EOF
