/**
 * Collects what the brokers know, for a metadata rebuild. This file has both ends of the exchange. The brokers connect
 * by themselves, since they are looking for a name server.
 */
import { type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import {
  HeldGroupSchema,
  HeldTopicSchema,
  type Knowledge,
  type KnowledgeSchema,
  type Registration,
  type SessionRequest,
  type SessionRequestSchema,
  type SessionResponseSchema,
} from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Link, LinkListener } from "../../../common/model/cluster/network.js";
import { checkProtocol } from "../../../common/model/cluster/protocol.js";
import { inParts } from "../../../common/model/cluster/sizes.js";
import type { Catalog } from "../store/catalog.js";
import type { BrokerFindings } from "./rebuild.js";
import { entryBytes } from "../store/store-change.js";

/** What a broker's shards hold. */
export type ShardInspection = Pick<Knowledge, "copies" | "topics" | "groups">;

export function reportShards(
  link: Link<typeof SessionRequestSchema>,
  catalog: Catalog,
  contents: ShardInspection,
): void {
  const send = (value: MessageInitShape<typeof KnowledgeSchema>): void =>
    link.send({ step: { case: "knowledge", value } });
  for (const entries of inParts(catalog.entries(), entryBytes)) send({ entries });
  for (const topics of inParts(contents.topics, (held) => toBinary(HeldTopicSchema, held).length)) send({ topics });
  for (const groups of inParts(contents.groups, (held) => toBinary(HeldGroupSchema, held).length)) send({ groups });
  send({ copies: contents.copies, revision: catalog.revision, last: true });
}

function retryLater(): GantryError {
  return new GantryError("NOT_LEADER", "The cluster's metadata is being rebuilt.", { retryable: true });
}

/** Stands in for a name server until each of the named brokers has reported. */
export class BrokerReports {
  readonly done: Promise<BrokerFindings[]>;
  private readonly awaited: Set<string>;
  private readonly reports: BrokerFindings[] = [];
  private finish!: (all: BrokerFindings[]) => void;
  private fail!: (error: GantryError) => void;

  constructor(
    brokers: readonly string[],
    private readonly logger: Logger,
  ) {
    this.awaited = new Set(brokers);
    this.done = new Promise((resolve, reject): void => {
      this.finish = resolve;
      this.fail = reject;
    });
    logger.info({ waitingFor: brokers }, "Waiting for the brokers");
  }

  accept(link: Link<typeof SessionResponseSchema>): LinkListener<typeof SessionRequestSchema> {
    let registration: Registration | undefined;
    const parts: Knowledge[] = [];
    return {
      message: ({ step }: SessionRequest): void => {
        if (step.case === "registration") {
          this.checkAwaited((registration = step.value));
          link.send({ step: { case: "askKnowledge", value: true } });
        } else if (step.case === "knowledge" && registration) {
          parts.push(step.value);
          if (!step.value.last) return;
          this.record(registration, parts);
          throw retryLater();
        } else link.send({});
      },
      closed: (): void => undefined,
    };
  }

  private checkAwaited({ broker, protocol, clusterId }: Registration): void {
    if (!broker) throw retryLater();
    checkProtocol(protocol, `broker ${quote(broker.name)}`, "the rebuild");
    if (this.awaited.has(broker.name)) return;
    if (clusterId !== "" && !this.reports.some((one: BrokerFindings): boolean => one.broker.name === broker.name)) {
      const reason = `Broker ${quote(broker.name)} is running, and is not among --brokers.`;
      this.fail(new GantryError("INVALID_ARGUMENT", reason, { hint: "Nothing was changed. Add it, or stop it." }));
    }
    throw retryLater();
  }

  private record({ broker, clusterId, protocol }: Registration, parts: readonly Knowledge[]): void {
    if (!this.awaited.delete(broker!.name)) return;
    const { copies, revision } = parts.at(-1)!;
    this.reports.push({
      ...{ broker: { ...broker!, protocol: protocol!.newest }, clusterId, copies, revision },
      entries: parts.flatMap(({ entries }: Knowledge) => entries),
      topics: parts.flatMap(({ topics }: Knowledge) => topics),
      groups: parts.flatMap(({ groups }: Knowledge) => groups),
    });
    this.logger.info({ broker: broker!.name, waitingFor: [...this.awaited] }, "A broker has reported its metadata");
    if (this.awaited.size === 0) this.finish(this.reports);
  }
}
