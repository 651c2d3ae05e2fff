# shellcheck shell=bash source=../app.sh
# Commits, a threaded repack, a clone and a full check.
. "$(dirname "$0")/../app.sh"
needs git

export GIT_CONFIG_GLOBAL=/dev/null GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@example.com,DATE='2020-01-01T00:00Z'}
git=("${on_heap[@]}" git)
"${git[@]}" init --quiet --initial-branch main origin
for commit in {1..15}; do
  for file in {1..20}; do seq "$commit" "$file" 30000 >"origin/$file"; done
  "${git[@]}" -C origin add .
  "${git[@]}" -C origin commit --quiet --message "Change $commit"
done
"${git[@]}" -C origin repack -adfq --threads 4
"${git[@]}" clone --quiet --no-local origin copy
"${git[@]}" -C copy fsck --strict
"${git[@]}" -C copy log --stat
