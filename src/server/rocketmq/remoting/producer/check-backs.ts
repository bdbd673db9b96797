/** Asks a connection's producers about their groups' undecided transactions. */
import { create } from "@bufbuild/protobuf";
import { CheckTransactionsRequestSchema } from "../../../../../gen/gantry/v1/producer_pb.js";
import { GantryError } from "../../../../common/model/errors.js";
import { randomId } from "../../../../common/model/ids.js";
import { LIMITS } from "../../../../common/model/limits.js";
import type { ProducerApi } from "../../../api/producer/producer-api.js";
import { CheckBackStream, type Checker } from "../../check-back-stream.js";
import { originOf } from "../../origin.js";
import { offsetIdOf } from "../messages/hosts.js";
import { formatProperties, PROPERTY } from "../messages/properties.js";
import { RecordWriter } from "../messages/record-writer.js";
import { nameOfClient } from "../names.js";
import type { Peer } from "../peer.js";
import type { Request } from "../request.js";
import { CLIENT_REQUEST, SYS_FLAG } from "../wire/codes.js";

export const GROUPS_PER_CONNECTION_MAX = 1024;
/** What a connection may have, however many the others have. */
const ASSURED_GROUPS = 8;

/** The client finds its producer by `clientGroup`. */
function checkerOf(peer: Peer, clientGroup: string, clientNameOf: (topic: string) => string): Checker {
  const ask: Checker["ask"] = (transaction, message) => {
    const { storeHost } = peer;
    const topic = clientNameOf(transaction.topic);
    const records = new RecordWriter(storeHost);
    const properties = formatProperties([
      [PROPERTY.half, "true"],
      [PROPERTY.producerGroup, clientGroup],
      // The Go client loses the request's own field.
      [PROPERTY.transactionId, transaction.id],
      [PROPERTY.checks, String(transaction.checks)],
    ]);
    records.add(message, { topic, properties, sysFlag: SYS_FLAG.half });
    const fields = {
      topic,
      transactionId: transaction.id,
      msgId: originOf(message)?.messageId || message.id,
      offsetMsgId: offsetIdOf(storeHost, message.queue, -1),
      commitLogOffset: 0,
      tranStateTableOffset: 0,
    };
    peer.notify(CLIENT_REQUEST.checkTransaction, { fields, body: records.finish() });
  };
  return { hasRoom: () => peer.hasRoom(), ask };
}

/** The producer groups of one connection. */
export class ProducerGroups {
  /** While the connection lasts, the check-backs of its own transactions come to it. */
  readonly producer: string;
  /** By the client's name for the group. */
  private readonly streams: Map<string, CheckBackStream> = new Map();

  constructor(
    private readonly api: ProducerApi,
    private readonly peer: Peer,
    /** Shared by the port's connections. */
    private readonly port: { streams: number },
  ) {
    this.producer = nameOfClient(`${peer.remote.text}-${randomId()}`);
    peer.onClose(() => {
      for (const stream of [...this.streams.values()]) stream.end();
    });
  }

  /** A stream that has ended is opened again at the next heartbeat or half message. */
  join(request: Request, clientGroup: string): void {
    let stream: CheckBackStream | undefined;
    try {
      const group = request.groupOf(clientGroup);
      if (this.streams.has(clientGroup) || !this.hasRoom()) return;
      stream = new CheckBackStream(checkerOf(this.peer, clientGroup, request.clientNamer()));
      this.streams.set(clientGroup, stream);
      this.port.streams++;
      stream.onClose(() => {
        this.streams.delete(clientGroup);
        this.port.streams--;
      });
      const wanted = create(CheckTransactionsRequestSchema, { group, producer: this.producer, answersUnknown: true });
      this.api.checkTransactions(request.principal, wanted, stream);
    } catch (caught) {
      stream?.end();
      // Its half messages are refused for the same reason, and say why.
      if (!(caught instanceof GantryError)) throw caught;
    }
  }

  leave(clientGroup: string): void {
    this.streams.get(clientGroup)?.end();
  }

  private hasRoom(): boolean {
    const { size } = this.streams;
    if (this.peer.closed || size >= GROUPS_PER_CONNECTION_MAX) return false;
    return size < ASSURED_GROUPS || this.port.streams < LIMITS.calls;
  }
}
