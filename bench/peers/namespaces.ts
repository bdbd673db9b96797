// Runs Node in a network and process namespace that ends with it, so that peers can use their fixed ports.
import { Child, withDirectory } from "../processes.js";

const NAMESPACES = ["--user", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"];
/** Java looks the host's name up, and would otherwise wait for a name server that it cannot reach. */
const ENTER = 'ip link set lo up && hostname localhost && export HOME="$0" TMPDIR="$0" && cd "$0" && exec "$@"';

export function runIsolated(args: readonly string[], onLine: (line: string) => void = console.error): Promise<void> {
  return withDirectory(async (scratch: string) => {
    const child = new Child([...NAMESPACES, "sh", "-c", ENTER, scratch, process.execPath, ...args], "unshare");
    let started = false;
    for await (const line of child.lines()) {
      started = true;
      onLine(line);
    }
    await child.end("SIGKILL");
    if (child.stderr) console.error(child.stderr);
    if (!started && child.stderr)
      console.error("The run needs Linux, `unshare`, `ip`, and the right to make namespaces.");
  });
}
