import { create } from "@bufbuild/protobuf";
import { Edge, type Position } from "../../../../gen/gantry/v1/message_pb.js";
import { Outcome, type TransactionNotice, TransactionNoticeSchema } from "../../../../gen/gantry/v1/transaction_pb.js";
import { decodeEvent } from "../../state/records/records.js";
import { terms } from "../../state/records/terms.js";
import { formatMessageId } from "../../../common/model/ids.js";
import { LIMITS } from "../../../common/model/limits.js";
import { type Rank, RANK_MAX } from "../../log/log-store.js";
import { rankAfter } from "../record-hits.js";
import { formatToken, parseToken } from "../queries/page-token.js";
import type { Needs } from "../parts.js";

/** Reads one topic's transaction notices in order. */
export class NoticeCursor {
  /** The rank of the last notice read: its time and its number. Ranks only rise, even after the clock steps back. */
  private last: Rank;
  private readonly sinceMs: number = 0;

  constructor(
    private readonly deps: Needs<"state" | "journal" | "reader" | "clock">,
    private readonly topicId: string,
    from: Position | undefined,
    cursor: string | undefined,
  ) {
    const place = from?.place;
    const [major, minor] = parseToken(cursor ?? "", 2) as [number, number];
    // Older notices linger until their segment goes, so a transaction's first could be there without its last.
    const oldestMs = Math.max(0, Math.floor(deps.clock.wallMs()) - LIMITS.outcomeMs + 1);
    const sinceMs = place?.case === "timeMs" ? Math.min(Number(place.value), RANK_MAX) : 0;
    const { time, transactions } = deps.state;
    if (place?.value !== Edge.LATEST) this.sinceMs = cursor ? sinceMs : Math.max(sinceMs, oldestMs);
    if (cursor) this.last = { major, minor };
    else if (place?.value !== Edge.LATEST) this.last = { major: this.sinceMs, minor: 0 };
    else this.last = { major: time.noticeRank(time.latestMs), minor: transactions.lastStep };
  }

  get token(): string {
    return formatToken(this.last.major, this.last.minor);
  }

  /** The next committed notices, up to a number and before a time. Undefined when there are none. */
  async next(throughNumber: number, untilMs: number): Promise<TransactionNotice[] | undefined> {
    const { state, journal, reader } = this.deps;
    const committedNumber = Math.min(throughNumber, state.transactions.lastStep);
    await journal.committed();
    const search = { term: terms.notice(this.topicId), from: rankAfter(this.last), limit: 256, bytesMax: 256 * 1024 };
    const hits = (await reader.search(search)).filter(
      ({ major, minor }) => minor <= committedNumber && (major < untilMs || major <= state.time.highestMs),
    );
    if (hits.length === 0) return undefined;
    return hits.flatMap(({ major, minor, records: [record] }) => {
      this.last = { major, minor };
      const event = record && decodeEvent(record);
      if (event?.case !== "transactionStep") return [];
      const { id, outcome, group, tag, orderKey, lookupKeys, queue, offset, timeMs } = event.value;
      if (timeMs < this.sinceMs || timeMs >= untilMs) return [];
      const { shard } = state;
      const notice = { outcome, group, tag, orderKey, lookupKeys, queue, shard, cursor: this.token };
      return create(TransactionNoticeSchema, {
        ...notice,
        id: formatMessageId({ ...id!, shard }),
        timeMs: BigInt(timeMs),
        ...(outcome === Outcome.COMMIT && offset >= 0 && { offset: BigInt(offset) }),
      });
    });
  }
}
