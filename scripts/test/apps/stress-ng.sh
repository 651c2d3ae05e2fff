# shellcheck shell=bash source=../app.sh
# Its malloc stressor, which verifies block contents, in processes and threads.
. "$(dirname "$0")/../app.sh"
needs stress-ng

"${on_heap[@]}" stress-ng --malloc 2 --malloc-pthreads 4 --malloc-max 4096 --malloc-touch --verify --timeout 5 --verbose >log 2>&1
cat log >&2
# stress-ng quietly restarts a stressor that has been killed.
grep -oE '(un)?successful run completed|child died.*|fail:.*' log
