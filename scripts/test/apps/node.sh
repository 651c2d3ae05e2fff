# shellcheck shell=bash source=../app.sh
# Worker threads that hand malloc-backed buffers to the main thread.
. "$(dirname "$0")/../app.sh"
needs node

cat >main.js <<'EOF'
const { Worker, isMainThread, parentPort, workerData } = require('node:worker_threads');
const { createHash } = require('node:crypto');
const { gzipSync, gunzipSync } = require('node:zlib');
if (isMainThread) {
  Promise.all([1, 2, 3, 4].map((workerData) => new Promise((done) => {
    const hash = createHash('sha256');
    new Worker(__filename, { workerData })
      .on('message', (bytes) => hash.update(gunzipSync(bytes)))
      .on('exit', () => done(hash.digest('hex')));
  }))).then(console.log);
} else {
  for (let n = 1; n <= 300; n++) parentPort.postMessage(gzipSync(Buffer.alloc(n * 997, `${n * workerData}`)));
}
EOF
"${on_heap[@]}" node main.js
