# shellcheck shell=bash source=../app.sh
# A page whose script builds a large document, with every connection turned off.
. "$(dirname "$0")/../app.sh"
needs chromium

cat >page.html <<'EOF'
<body><script>
  for (let n = 0; n < 20000; n++) document.body.appendChild(document.createElement('p')).textContent = n * n;
  document.body.textContent = `total ${[...document.querySelectorAll('p')].reduce((sum, p) => sum + p.offsetHeight + +p.textContent, 0)}`;
</script>
EOF
isolated=() as_root=()
[[ $EUID != 0 ]] || isolated=(unshare --net) as_root=(--no-sandbox)
HOME=$PWD DBUS_SESSION_BUS_ADDRESS=disabled: DBUS_SYSTEM_BUS_ADDRESS=disabled: "${isolated[@]}" "${on_heap[@]}" \
  chromium "${as_root[@]}" --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
  --disable-component-update --disable-sync --no-proxy-server --host-resolver-rules='MAP * ~NOTFOUND' \
  --user-data-dir="$PWD/profile" --dump-dom "file://$PWD/page.html" | grep -E 'total [0-9]+'
