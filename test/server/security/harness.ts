import { execFile } from "node:child_process";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { type Client, connect, type ConnectOptions, type Rule } from "../../../src/client/index.js";

const openssl = (...words: string[]) => promisify(execFile)("openssl", words);
const NEW_KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"];

export async function makeAuthority(folder: string, name: string) {
  const [file, keyFile] = [join(folder, `${name}.pem`), join(folder, `${name}.key`)];
  await openssl("req", "-x509", ...NEW_KEY, "-subj", `/CN=${name}`, "-keyout", keyFile, "-out", file);
  const pem = await readFile(file, "utf8");
  async function issue(commonName: string, alternatives = "IP:127.0.0.1") {
    const [tlsCert, tlsKey] = ["pem", "key"].map((end) => join(folder, `${name}-${commonName}.${end}`)) as [
      string,
      string,
    ];
    await openssl(
      ...["req", "-x509", ...NEW_KEY, "-subj", `/CN=${commonName}`, "-CA", file, "-CAkey", keyFile],
      ...["-addext", "basicConstraints=CA:FALSE", "-addext", `subjectAltName=${alternatives}`],
      ...["-keyout", tlsKey, "-out", tlsCert],
    );
    const [cert, key] = [await readFile(tlsCert, "utf8"), await readFile(tlsKey, "utf8")];
    return { files: { tlsCert, tlsKey, tlsCa: file }, tls: { ca: pem, cert, key } };
  }
  return { file, pem, issue };
}

export const CLUSTER_KEY = "c1".repeat(32);

export async function writeClusterKey(folder: string, name = "gantry.key", text = CLUSTER_KEY) {
  await writeFile(join(folder, name), `${text}\n`);
  return join(folder, name);
}

export function recordingLogger() {
  const lines: Record<string, unknown>[] = [];
  const log = (fields: object, msg: string) => void lines.push({ ...fields, msg });
  return { lines, debug: log, info: log, warn: log, error: log };
}

/** Makes clients and principals, and closes the clients together. */
export class Clients {
  readonly root: Client;
  private readonly all: Client[] = [];

  constructor(
    private readonly address: string,
    private readonly common: ConnectOptions = {},
  ) {
    this.root = this.connect({ token: CLUSTER_KEY });
  }

  connect(options: ConnectOptions, address = this.address): Client {
    this.all.push(connect(address, { ...this.common, ...options }));
    return this.all.at(-1)!;
  }

  async principal(name: string, ...rules: Rule[]) {
    await this.root.access.createPrincipal({ name, rules });
    const { id, token } = await this.root.access.createToken({ principal: name });
    return { id, token, client: this.connect({ token }) };
  }

  async close() {
    await Promise.all(this.all.map((client) => client.close({ timeoutMs: 0 })));
  }
}

/** "OK", or the code of the error. */
export function outcome(call: Promise<unknown>): Promise<string> {
  return call.then(
    () => "OK",
    (error) => error.code ?? String(error),
  );
}

export async function collect<Item>(items: AsyncIterable<Item> | Promise<Item[]>): Promise<Item[]> {
  const all: Item[] = [];
  for await (const item of await items) all.push(item);
  return all;
}
