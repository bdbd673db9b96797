import type { Socket } from "node:net";

const TLS_HANDSHAKE_BYTE = 0x16;
const FIRST_BYTE_TIMEOUT_MS = 10_000;

type Handler = (socket: Socket) => void;

/** For a port that takes both TLS and plaintext. A connection's first byte decides which handler gets it. */
export function eitherForm(tls: Handler, plaintext: Handler): Handler {
  return (socket: Socket): void => {
    const giveUp = (): void => void socket.destroy();
    socket.setTimeout(FIRST_BYTE_TIMEOUT_MS, giveUp);
    socket.once("data", (first: Buffer): void => {
      socket.setTimeout(0, giveUp).pause().unshift(first);
      if (first[0] === TLS_HANDSHAKE_BYTE) return tls(socket);
      plaintext(socket);
      // HTTP/2 takes the buffered bytes on the next tick, and would miss them if they flowed first. HTTP/1 waits for this.
      process.nextTick((): void => void socket.resume());
    });
  };
}
