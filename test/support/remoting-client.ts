/** A small client of RocketMQ's Remoting protocol. It shares no code with the server. */
import { createHmac } from "node:crypto";
import { once } from "node:events";
import net from "node:net";
import tls from "node:tls";
import { inflateSync } from "node:zlib";

export type Fields = Record<string, string | number | bigint | boolean | undefined>;

export interface Frame {
  code: number;
  version: number;
  opaque: number;
  flag: number;
  remark: string;
  fields: Record<string, string>;
  body: Buffer;
}

export interface RemotingOptions {
  accessKey?: { id: string; secret: string };
  /** Checks no certificate, as RocketMQ's clients do not. */
  tls?: boolean;
  /** Writes binary headers in place of JSON. */
  binary?: boolean;
  /** Sent with every request, as 5.x's `namespaceV2` is. */
  namespace?: string;
  version?: number;
}

export interface OutgoingMessage {
  body?: string | Buffer;
  queue?: number;
  properties?: Record<string, string | number>;
  flag?: number;
  sysFlag?: number;
  group?: string;
  reconsumeTimes?: number;
  maxReconsumeTimes?: number;
}

export interface MessageRecord {
  queueId: number;
  flag: number;
  queueOffset: number;
  physicalOffset: bigint;
  sysFlag: number;
  bornAtMs: number;
  bornHost: Buffer;
  storedAtMs: number;
  storeHost: Buffer;
  reconsumeTimes: number;
  body: Buffer;
  topic: string;
  properties: Record<string, string>;
}

function int(bytes: 1 | 2 | 4, value: number): Buffer {
  const buffer = Buffer.alloc(bytes);
  buffer.writeUIntBE(bytes === 4 ? value >>> 0 : value % 256 ** bytes, 0, bytes);
  return buffer;
}

function sized(lengthBytes: 2 | 4, value: string | Buffer): Buffer {
  return Buffer.concat([int(lengthBytes, Buffer.byteLength(value)), Buffer.from(value)]);
}

export function encodeFrame(frame: Partial<Frame> & { code: number }, binary = false): Buffer {
  const { code, version = 479, opaque = 0, flag = 0, remark = "", fields = {}, body = Buffer.alloc(0) } = frame;
  const pairs = Object.entries(fields).flatMap(([name, value]) => (binary ? [sized(2, name), sized(4, value)] : []));
  const header = binary
    ? Buffer.concat([
        ...[int(2, code), int(1, 0), int(2, version), int(4, opaque), int(4, flag)],
        ...[sized(4, remark), sized(4, Buffer.concat(pairs))],
      ])
    : Buffer.from(JSON.stringify({ code, language: "JAVA", version, opaque, flag, remark, extFields: fields }));
  const formatAndLength = int(4, (binary ? 1 << 24 : 0) | header.length);
  return Buffer.concat([int(4, 4 + header.length + body.length), formatAndLength, header, body]);
}

export function encodeProperties(properties: Record<string, string | number> = {}): string {
  return Object.entries(properties)
    .map(([name, value]) => `${name}\x01${value}\x02`)
    .join("");
}

export function decodeProperties(text: string): Record<string, string> {
  const pairs = text.split("\x02").filter((pair) => pair !== "");
  return Object.fromEntries(pairs.map((pair) => pair.split("\x01") as [string, string]));
}

/** The body of a batch. */
export function encodeBatch(messages: readonly OutgoingMessage[]): Buffer {
  return Buffer.concat(
    messages.flatMap(({ body = "", flag = 0, properties }) => {
      const rest = Buffer.concat([
        Buffer.alloc(8),
        int(4, flag),
        sized(4, body),
        sized(2, encodeProperties(properties)),
      ]);
      return [int(4, 4 + rest.length), rest];
    }),
  );
}

/** The body of a pull, a pop, a lookup or a check-back. Throws at a record that the Java client could not read. */
export function decodeRecords(bytes: Buffer): MessageRecord[] {
  const records: MessageRecord[] = [];
  let at = 0;
  const take = (count: number) => bytes.subarray(at, (at += count));
  const i32 = () => take(4).readInt32BE();
  const i64 = () => take(8).readBigInt64BE();
  while (at < bytes.length) {
    const end = at + i32();
    if (i32() >>> 0 !== 0xdaa320a7) throw new Error("A record has the wrong magic number.");
    i32();
    const place = { queueId: i32(), flag: i32(), queueOffset: Number(i64()), physicalOffset: i64() };
    const sysFlag = i32();
    const born = { bornAtMs: Number(i64()), bornHost: take(sysFlag & 0x10 ? 20 : 8) };
    const store = { storedAtMs: Number(i64()), storeHost: take(sysFlag & 0x20 ? 20 : 8) };
    const reconsumeTimes = i32();
    i64();
    const packed = take(i32());
    if (packed.length === 0) throw new Error("A record has no body.");
    const body = sysFlag & 1 ? inflateSync(packed) : packed;
    const topic = take(take(1).readInt8()).toString();
    const properties = decodeProperties(take(take(2).readInt16BE()).toString());
    if (at !== end) throw new Error("A record's size does not match its fields.");
    records.push({ ...place, sysFlag, ...born, ...store, reconsumeTimes, body, topic, properties });
  }
  return records;
}

export function jsonOf<Value = Record<string, unknown>>({ body }: Frame): Value {
  return JSON.parse(body.toString()) as Value;
}

/** The fields of a send, by their letters. */
export function sendFields(topic: string, message: OutgoingMessage = {}): Fields {
  const { queue = 0, sysFlag = 0, flag = 0, group = "producers", properties, reconsumeTimes = 0 } = message;
  const [i, l] = [encodeProperties(properties), message.maxReconsumeTimes];
  return {
    a: group,
    b: topic,
    c: "TBW102",
    d: 4,
    e: queue,
    f: sysFlag,
    g: Date.now(),
    h: flag,
    i,
    j: reconsumeTimes,
    l,
  };
}

export class RemotingClient {
  /** What the server has sent by itself and `nextRequest` has not taken, oldest first. */
  readonly requests: Frame[] = [];
  readonly closed: Promise<void>;
  private readonly calls = new Map<number, { resolve(frame: Frame): void; reject(error: Error): void }>();
  private readonly waiters = new Set<() => void>();
  private unread = Buffer.alloc(0);
  private lastOpaque = 0;

  private constructor(
    readonly socket: net.Socket,
    private readonly options: RemotingOptions,
  ) {
    socket.setNoDelay().on("error", () => undefined);
    socket.on("data", (chunk: Buffer) => this.read(chunk));
    this.closed = new Promise((resolve) => socket.once("close", () => resolve()));
    void this.closed.then(() => {
      for (const call of this.calls.values()) call.reject(new Error("The connection closed."));
    });
  }

  static async connect(address: string, options: RemotingOptions = {}): Promise<RemotingClient> {
    const [, host, port] = /^\[?(.*?)\]?:(\d+)$/.exec(address)!;
    const place = { host, port: Number(port) };
    const socket = options.tls ? tls.connect({ ...place, rejectUnauthorized: false }) : net.connect(place);
    await once(socket, options.tls ? "secureConnect" : "connect");
    return new RemotingClient(socket, options);
  }

  /** A body that is not a buffer or text goes as JSON. Rejects if the connection closes first. */
  call(code: number, fields: Fields = {}, body?: unknown): Promise<Frame> {
    if (this.socket.destroyed) return Promise.reject(new Error("The connection closed."));
    const opaque = this.write(code, 0, fields, body);
    return new Promise((resolve, reject) => this.calls.set(opaque, { resolve, reject }));
  }

  oneWay(code: number, fields: Fields = {}, body?: unknown): void {
    this.write(code, 2, fields, body);
  }

  send(topic: string, message: OutgoingMessage = {}): Promise<Frame> {
    return this.call(310, sendFields(topic, message), message.body);
  }

  heartbeat(clientID: string, data: { producerDataSet?: unknown[]; consumerDataSet?: unknown[] } = {}): Promise<Frame> {
    return this.call(34, {}, { clientID, producerDataSet: [], consumerDataSet: [], ...data });
  }

  /** Takes the server's oldest request with this code, and waits for one if need be. */
  async nextRequest(code: number): Promise<Frame> {
    for (;;) {
      const index = this.requests.findIndex((request) => request.code === code);
      if (index >= 0) return this.requests.splice(index, 1)[0]!;
      await new Promise<void>((wake) => this.waiters.add(wake));
    }
  }

  respond({ opaque }: Frame, code = 0): void {
    this.socket.write(encodeFrame({ code, opaque, flag: 1 }));
  }

  /** Sends what has been written, and then closes. */
  close(): Promise<void> {
    this.socket.end(() => this.socket.destroy());
    return this.closed;
  }

  private write(code: number, flag: number, given: Fields, content: unknown = ""): number {
    const { accessKey, namespace, binary, version = 479 } = this.options;
    const body = Buffer.from(
      typeof content === "string" || Buffer.isBuffer(content) ? content : JSON.stringify(content),
    );
    const all = { ...given, ...(namespace && { ns: namespace, nsd: true }), AccessKey: accessKey?.id };
    const present = Object.entries(all).filter(([, value]) => value !== undefined);
    const fields = Object.fromEntries(present.map(([name, value]) => [name, String(value)]));
    if (accessKey) {
      const names = Object.keys(fields).sort();
      const signed = names.filter((name) => version > 399 || name !== "_UNIQUE_KEY_QUERY").map((name) => fields[name]);
      fields.Signature = createHmac("sha1", accessKey.secret).update(signed.join("")).update(body).digest("base64");
    }
    this.socket.write(encodeFrame({ code, version, opaque: ++this.lastOpaque, flag, fields, body }, binary));
    return this.lastOpaque;
  }

  private read(chunk: Buffer): void {
    let unread = Buffer.concat([this.unread, chunk]);
    while (unread.length >= 4 && unread.length >= 4 + unread.readInt32BE()) {
      const [end, bodyStart] = [4 + unread.readInt32BE(), 8 + unread.readInt32BE(4)];
      const header = JSON.parse(unread.toString("utf8", 8, bodyStart)) as Frame & { extFields?: Frame["fields"] };
      const { code, version, opaque, flag, remark = "", extFields: fields = {} } = header;
      this.receive({ code, version, opaque, flag, remark, fields, body: unread.subarray(bodyStart, end) });
      unread = unread.subarray(end);
    }
    this.unread = unread;
  }

  private receive(frame: Frame): void {
    if (frame.flag & 1) {
      this.calls.get(frame.opaque)?.resolve(frame);
      this.calls.delete(frame.opaque);
      return;
    }
    this.requests.push(frame);
    for (const wake of this.waiters) wake();
    this.waiters.clear();
  }
}
