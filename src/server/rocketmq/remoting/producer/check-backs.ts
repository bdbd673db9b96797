/** Asks a connection's producers about their groups' undecided transactions. */
import { create } from "@bufbuild/protobuf";
import {
  CheckTransactionsRequestSchema,
  CheckTransactionsResponseSchema,
} from "../../../../../gen/gantry/v1/producer_pb.js";
import type { ResponseStream } from "../../../../cluster/routing/response-stream.js";
import { type EncodedResponse, joinParts } from "../../../../common/model/encoding/wire.js";
import { GantryError } from "../../../../common/model/errors.js";
import { randomId } from "../../../../common/model/ids.js";
import { decode } from "../../../../common/rpc/codec.js";
import type { ProducerApi } from "../../../api/producer/producer-api.js";
import { originOf } from "../../origin.js";
import { offsetIdOf } from "../messages/hosts.js";
import { formatProperties, PROPERTY } from "../messages/properties.js";
import { RecordWriter } from "../messages/record-writer.js";
import { nameOfClient } from "../names.js";
import type { Peer } from "../peer.js";
import type { Request } from "../request.js";
import { CLIENT_REQUEST, SYS_FLAG } from "../wire/codes.js";

/** For one connection. */
const GROUPS_MAX = 1024;

/** One group's check-backs, as requests on a connection. Ending it leaves the connection open. */
class CheckBackStream implements ResponseStream {
  closed: boolean = false;
  private readonly closeListeners: ((cause: "ended") => void)[] = [];

  constructor(
    private readonly peer: Peer,
    /** The client finds its producer by this name. */
    private readonly clientGroup: string,
    private readonly clientNameOf: (topic: string) => string,
  ) {}

  hasRoom(): boolean {
    return !this.closed && this.peer.hasRoom();
  }

  write(response: EncodedResponse): void {
    const { transaction, message } = decode(CheckTransactionsResponseSchema, joinParts(response));
    if (!transaction || !message) return;
    const { storeHost } = this.peer;
    const topic = this.clientNameOf(transaction.topic);
    const records = new RecordWriter(storeHost);
    const properties = formatProperties([
      [PROPERTY.half, "true"],
      [PROPERTY.producerGroup, this.clientGroup],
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
    this.peer.notify(CLIENT_REQUEST.checkTransaction, { fields, body: records.finish() });
  }

  end(): void {
    this.closed = true;
    for (const listener of this.closeListeners.splice(0)) listener("ended");
  }

  /** Shards look for room again by themselves. */
  onRoom(): void {}

  onClose(listener: (cause: "ended") => void): void {
    if (this.closed) listener("ended");
    else this.closeListeners.push(listener);
  }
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
      if (this.streams.has(clientGroup) || this.streams.size >= GROUPS_MAX || this.peer.closed) return;
      stream = new CheckBackStream(this.peer, clientGroup, request.clientNamer());
      this.streams.set(clientGroup, stream);
      stream.onClose(() => this.streams.delete(clientGroup));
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
}
