// What the transport and the disk allow: bare grpc-js moving large frames to a synced file and back, with no protobuf,
// no index, no groups, and no work for a message beyond copying it into its frame.
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { BUSY_NODE_FLAGS, Child, withDirectory } from "../processes.js";

/** Messages a second. */
export interface Ceiling {
  send: number;
  read: number;
  oneAtATime: number;
}

function script(name: string): string {
  return fileURLToPath(new URL(name, import.meta.url));
}

/** Both sides are fresh processes: in one with a larger heap, collecting the frames would lower the ceiling. */
export function measureCeiling(bodyBytes: number, messages: number, singles: number): Promise<Ceiling> {
  return withDirectory(async (directory: string) => {
    const server = new Child([...BUSY_NODE_FLAGS, script("server.js"), join(directory, "log")]);
    let client: Child | undefined;
    try {
      client = new Child([
        ...BUSY_NODE_FLAGS,
        script("client.js"),
        await server.listening(),
        ...[bodyBytes, messages, singles].map(String),
      ]);
      return JSON.parse((await client.printed(/\{.*\}/))[0]) as Ceiling;
    } finally {
      await client?.end("SIGKILL");
      await server.end("SIGKILL");
    }
  });
}
