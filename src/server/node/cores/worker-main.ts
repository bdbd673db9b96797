// What a supervisor forks.

/** As after a crash, which loses nothing. `process.exit` would wait for a disk that hangs. */
function die(): void {
  process.kill(process.pid, "SIGKILL");
}

// A terminal and systemd signal the whole group. The supervisor stops its workers itself, in order.
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, (): void => undefined);
if (process.connected) process.once("disconnect", die);
else die();

const [{ tuneGarbageCollector }, { Ipc }, { Worker }] = await Promise.all([
  import("../gc-tuning.js"),
  import("./ipc.js"),
  import("./worker.js"),
]);
tuneGarbageCollector();
new Worker(new Ipc(process, die));
