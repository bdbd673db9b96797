// The command, as a child of `gantry cluster local`. It stops when its parent has gone, however that came about.
function stop(): void {
  process.kill(process.pid, "SIGTERM");
}

if (process.connected) process.once("disconnect", stop);
else stop();
process.channel?.unref();

await import("../../main.js");
