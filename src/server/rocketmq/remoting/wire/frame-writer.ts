/** Gathers the frames that leave a connection in one write. Every client reads JSON headers, whichever kind it writes. */
import { type Content, type FieldValue, PREFIX_BYTES } from "./command.js";
import { Literal, OutputBuffer } from "./output-buffer.js";

/** RocketMQ 5.3.3. Clients turn features off for a server that seems old. */
const SERVER_VERSION = 479;
/** Up to here, copying a body costs less than writing it by itself. */
const COPIED_BODY_BYTES_MAX = 16 * 1024;
/** Enough for a usual header, and so for any of its parts but a text. */
const HEADER_BYTES = 256;
const QUOTE = 0x22;
const COMMA = 0x2c;
const COLON = 0x3a;
const CLOSING_BRACE = 0x7d;

const PARTS = {
  code: new Literal(`{"language":"JAVA","version":${SERVER_VERSION},"code":`),
  opaque: new Literal(`"opaque":`),
  flag: new Literal(`"flag":`),
  remark: new Literal(`"remark":`),
  fields: new Literal(`"extFields":{`),
};

export class FrameWriter {
  private readonly out: OutputBuffer = new OutputBuffer();
  private parts: Buffer[] = [];
  private partBytes: number = 0;

  get bytes(): number {
    return this.partBytes + this.out.at;
  }

  /** The names of fields are ASCII, and need no escapes. */
  add(code: number, opaque: number, flag: number, { remark, fields, body }: Content): void {
    const { out } = this;
    const start = out.at;
    out.makeRoom(2 * HEADER_BYTES);
    out.at += PREFIX_BYTES;
    this.number(PARTS.code, code);
    this.number(PARTS.opaque, opaque);
    this.number(PARTS.flag, flag);
    if (remark) {
      out.literal(PARTS.remark);
      this.value(remark);
    }
    out.literal(PARTS.fields);
    for (const name in fields) {
      const value = fields[name];
      if (value === undefined) continue;
      out.byte(QUOTE);
      out.ascii(name, QUOTE);
      out.byte(COLON);
      this.value(value);
    }
    if (out.bytes[out.at - 1] === COMMA) out.at--;
    out.byte(CLOSING_BRACE);
    out.byte(CLOSING_BRACE);
    const headerBytes = out.at - start - PREFIX_BYTES;
    out.words.setInt32(start, 4 + headerBytes + (body?.length ?? 0));
    out.words.setInt32(start + 4, headerBytes);
    if (body) this.body(body);
  }

  take(): Buffer[] {
    const { parts, out } = this;
    if (out.at > 0) parts.push(out.take());
    this.parts = [];
    this.partBytes = 0;
    return parts;
  }

  private number(name: Literal, value: number): void {
    this.out.literal(name);
    this.out.decimal(value, COMMA);
  }

  /** Leaves a comma after it, and room for the next name and number. */
  private value(value: FieldValue): void {
    const { out } = this;
    if (typeof value === "number") {
      out.byte(QUOTE);
      out.decimal(value, QUOTE);
    } else if (typeof value === "function") {
      out.byte(QUOTE);
      value(out);
      out.makeRoom(1);
      out.byte(QUOTE);
    } else {
      const text = JSON.stringify(String(value));
      out.makeRoom(Buffer.byteLength(text));
      out.at += out.bytes.write(text, out.at);
    }
    out.makeRoom(HEADER_BYTES);
    out.byte(COMMA);
  }

  private body(body: Buffer): void {
    const { out } = this;
    if (body.length <= COPIED_BODY_BYTES_MAX) {
      out.makeRoom(body.length);
      return out.copy(body, 0, body.length);
    }
    this.partBytes += out.at + body.length;
    this.parts.push(out.take(), body);
  }
}
