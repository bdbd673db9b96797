/**
 * The store of one term of one name server, which is its only writer. Every transaction compares the election key, so a
 * deposed name server writes nothing. It also compares and writes the head, so it can be sent again when its answer is
 * lost, and takes effect once at most.
 */
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  Compare_Target,
  type CompareSchema,
  type KeyValue,
  type OperationSchema,
  TxnRequestSchema,
} from "../../../../gen/etcd/etcd_pb.js";
import { GantryError } from "../../../common/model/errors.js";
import { randomId } from "../../../common/model/ids.js";
import { Semaphore } from "../../../common/util/semaphore.js";
import { formatOfEntry } from "../store/catalog.js";
import { REBUILD_HINT, type Store, type StoreChange, type StoreEntry } from "../store/store.js";
import { encode } from "../../../common/rpc/codec.js";
import { decodeValue, encodeValue } from "./etcd-values.js";
import { type Etcd, ETCD_LIMITS, keysUnder, listKeys } from "./etcd.js";

/** What etcd adds to a request before it measures it, with room to spare. */
const REQUEST_OVERHEAD_BYTES = 1024;
const BATCH_BYTES = ETCD_LIMITS.requestBytes / 3;

type Operation = MessageInitShape<typeof OperationSchema>;

export interface Fence {
  /** The election key, and the value that it has in this term. */
  readonly key: string;
  readonly value: Uint8Array;
  /** The term is over, or the store no longer knows what etcd holds. */
  broken(): void;
}

function deposed(): GantryError {
  return new GantryError("UNAVAILABLE", "This name server is no longer the active one.", {
    hint: "Try again shortly.",
    retryable: true,
  });
}

export class EtcdStore implements Store {
  revision: number = 0;
  private readonly headKey: string;
  private readonly folder: string;
  private readonly turns: Semaphore = new Semaphore(1);
  /** Both are known once the store has been listed. */
  private revisions: Map<string, number> = new Map();
  private headRevision: bigint = 0n;
  private closed: boolean = false;

  constructor(
    private readonly etcd: Etcd,
    prefix: string,
    private readonly fence: Fence,
  ) {
    this.headKey = `${prefix}/head`;
    this.folder = `${prefix}/metadata`;
  }

  list(): Promise<StoreEntry[]> {
    return this.turns.run(async (): Promise<StoreEntry[]> => {
      const { header, entries: heads } = await this.etcd.range({ key: this.headKey });
      const head = heads[0] && decodeValue(heads[0], "head");
      if (head?.incomplete) {
        throw new GantryError("DATA_DAMAGED", "A move or a rebuild of the metadata in etcd was cut short.", {
          hint: `Run gantry metadata move again. ${REBUILD_HINT}`,
        });
      }
      const listed = await listKeys(this.etcd, keysUnder(this.folder), header!.revision);
      const entries = listed.entries.map((stored: KeyValue): StoreEntry => {
        const { value, revision } = decodeValue(stored, "entry");
        return { key: stored.key.slice(this.folder.length + 1), value, revision };
      });
      this.headRevision = heads[0]?.modRevision ?? 0n;
      this.revision = head?.revision ?? 0;
      this.revisions = new Map(entries.map(({ key, revision }: StoreEntry) => [key, revision]));
      return entries;
    });
  }

  commit({ expected, writes }: StoreChange): Promise<number | undefined> {
    return this.turns.run(async (): Promise<number | undefined> => {
      if (this.closed) throw deposed();
      for (const [key, revision] of expected) if ((this.revisions.get(key) ?? 0) !== revision) return undefined;
      const revision = this.revision + 1;
      await this.write(
        [...writes].map(([key, value]): Operation => this.operation(key, value, revision)),
        revision,
      );
      for (const [key, value] of writes) {
        if (value) this.revisions.set(key, revision);
        else this.revisions.delete(key);
      }
      return revision;
    });
  }

  /** A replacement takes many transactions, and the head says "incomplete" until the last one. */
  replace(values: ReadonlyMap<string, Uint8Array>, revision: number): Promise<void> {
    return this.turns.run(async (): Promise<void> => {
      this.headRevision = (await this.etcd.range({ key: this.headKey })).entries[0]?.modRevision ?? 0n;
      await this.write([{ kind: { case: "delete", value: keysUnder(this.folder) } }], revision, true);
      let batch: Operation[] = [];
      let bytes = 0;
      for (const [key, value] of values) {
        const size = this.folder.length + key.length + value.length;
        if (batch.length === ETCD_LIMITS.operations - 1 || bytes + size > BATCH_BYTES) {
          await this.write(batch, revision, true);
          batch = [];
          bytes = 0;
        }
        batch.push(this.operation(key, value, revision));
        bytes += size;
      }
      await this.write(batch, revision);
      this.revisions = new Map([...values.keys()].map((key: string) => [key, revision]));
    });
  }

  async confirm(): Promise<void> {
    if (this.closed || !(await this.etcd.transact({ compare: [this.stillElected()] })).succeeded)
      throw this.giveUp(deposed());
  }

  close(): Promise<void> {
    return this.turns.run((): Promise<void> => Promise.resolve(void (this.closed = true)));
  }

  private operation(name: string, value: Uint8Array | undefined, revision: number): Operation {
    const key = `${this.folder}/${name}`;
    if (!value) return { kind: { case: "delete", value: { key } } };
    const stored = encodeValue({ case: "entry", value: { value, revision } }, formatOfEntry(name, value));
    return { kind: { case: "put", value: { key, value: stored } } };
  }

  private stillElected(): MessageInitShape<typeof CompareSchema> {
    return { target: Compare_Target.VALUE, key: this.fence.key, equals: { case: "value", value: this.fence.value } };
  }

  private async write(operations: Operation[], revision: number, incomplete: boolean = false): Promise<void> {
    const key = this.headKey;
    const writeId = randomId();
    const value = encodeValue({ case: "head", value: { revision, writeId, incomplete } });
    const request = {
      compare: [
        this.stillElected(),
        { target: Compare_Target.MOD_REVISION, key, equals: { case: "modRevision", value: this.headRevision } },
      ],
      success: [...operations, { kind: { case: "put", value: { key, value } } }],
      failure: [{ kind: { case: "range", value: { key } } }],
    } satisfies MessageInitShape<typeof TxnRequestSchema>;
    checkSize(request.success.length, encode(TxnRequestSchema, request).length);
    const { succeeded, header, outcomes } = await this.etcd.transact(request).catch((caught: unknown): never => {
      const error = GantryError.from(caught);
      // The write may still take effect, until the next election fences it.
      throw error.outcomeUnknown ? this.giveUp(error) : error;
    });
    const head = outcomes[0]?.range?.entries[0];
    if (!succeeded && !(head && value.equals(head.value))) {
      // If a successor has written since, an earlier try of this write may have taken effect before that.
      const { code, reason, hint } = deposed();
      const outcomeUnknown = (head?.modRevision ?? 0n) !== this.headRevision;
      throw this.giveUp(new GantryError(code, reason, { hint, retryable: true, outcomeUnknown }));
    }
    this.headRevision = succeeded ? header!.revision : head!.modRevision;
    this.revision = revision;
  }

  private giveUp(error: GantryError): GantryError {
    this.closed = true;
    this.fence.broken();
    return error;
  }
}

function checkSize(operations: number, bytes: number): void {
  if (operations <= ETCD_LIMITS.operations && bytes + REQUEST_OVERHEAD_BYTES <= ETCD_LIMITS.requestBytes) return;
  throw new GantryError(
    "LIMIT_EXCEEDED",
    `A change of ${operations} keys and ${bytes} bytes does not fit one transaction of etcd, which takes 128 and 1.5 MiB.`,
    { hint: "Change less at once." },
  );
}
