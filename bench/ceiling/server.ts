// The ceiling's broker: it appends frames to the file named by its argument, syncs them, and streams them back.
import { fdatasync, openSync, readSync, writeSync } from "node:fs";
import http2 from "node:http2";
import { crc32 } from "node:zlib";
import { Server, ServerCredentials, type ServerDuplexStream, type ServerWritableStream } from "@grpc/grpc-js";
import { CEILING_SERVICE, WINDOW_BYTES } from "./service.js";

const RECEIPT = Buffer.alloc(8);

class FrameLog {
  private readonly file: number = openSync(process.argv[2] ?? "", "w+");
  private sizeBytes: number = 0;
  /** The frames of the latest append stream, which is what a read returns. */
  private extents: { position: number; length: number }[] = [];
  private unsynced: (() => void)[] = [];
  private syncing: boolean = false;

  append(call: ServerDuplexStream<Buffer, Buffer>): void {
    this.extents = [];
    call.on("end", () => call.end());
    call.on("data", (frame: Buffer) => {
      crc32(frame);
      this.extents.push({ position: this.sizeBytes, length: frame.length });
      this.sizeBytes += writeSync(this.file, frame, 0, frame.length, this.sizeBytes);
      this.unsynced.push(() => call.write(RECEIPT));
      if (!this.syncing) this.sync();
    });
  }

  read(call: ServerWritableStream<Buffer, Buffer>): void {
    const remaining = this.extents.values();
    const writeUntilFull = (): void => {
      for (let next = remaining.next(); !next.done; next = remaining.next()) {
        const frame = Buffer.allocUnsafe(next.value.length);
        readSync(this.file, frame, 0, frame.length, next.value.position);
        crc32(frame);
        if (!call.write(frame)) return void call.once("drain", writeUntilFull);
      }
      call.end();
    };
    writeUntilFull();
  }

  /** One sync covers every frame that arrived while the last one ran. */
  private sync(): void {
    const confirmations = this.unsynced.splice(0);
    this.syncing = confirmations.length > 0;
    if (!this.syncing) return;
    fdatasync(this.file, (error: Error | null) => {
      if (error) throw error;
      for (const confirm of confirmations) confirm();
      this.sync();
    });
  }
}

// grpc-js has no option for a server's window. This shares no code with Gantry, so that a slip there cannot lower it.
const createServer = http2.createServer as (options: http2.ServerOptions) => http2.Http2Server;
http2.createServer = ((options: http2.ServerOptions): http2.Http2Server => {
  const server = createServer({ ...options, settings: { ...options.settings, initialWindowSize: WINDOW_BYTES } });
  return server.on("session", (session: http2.ServerHttp2Session) => session.setLocalWindowSize(2 * WINDOW_BYTES));
}) as typeof http2.createServer;

const log = new FrameLog();
const server = new Server();
server.addService(CEILING_SERVICE, { append: log.append.bind(log), read: log.read.bind(log) });
server.bindAsync("127.0.0.1:0", ServerCredentials.createInsecure(), (error: Error | null, port: number) => {
  if (error) throw error;
  console.log(`listening on 127.0.0.1:${port}`);
});
process.stdin.on("end", () => process.exit()).resume();
