import { once } from "node:events";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { onTestFinished } from "vitest";

/** Accepts connections until the test ends, and neither answers nor closes them. */
export async function silentServer(port = 0, host = "127.0.0.1") {
  const sockets: Socket[] = [];
  const server = createServer({ allowHalfOpen: true }, (socket) => {
    sockets.push(socket.on("error", () => undefined).resume());
  }).listen(port, host);
  onTestFinished(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  await once(server, "listening");
  return { address: `${host}:${(server.address() as AddressInfo).port}`, sockets };
}
