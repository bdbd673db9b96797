/** The calling end of pulls, reads and check-backs on a shard that another node leads. */
import type { ForwardResponse, PullReport } from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import { CheckTransactionsResponseSchema } from "../../../../gen/gantry/v1/producer_pb.js";
import type { GantryError } from "../../../common/model/errors.js";
import type { Amount, CheckSink, CreditAccount, CreditReport, Membership } from "../../../common/model/shard-api.js";
import { asBuffer } from "../../../common/model/encoding/wire.js";
import { decode } from "../../../common/rpc/codec.js";
import { itemCost, READ_WINDOW_BYTES } from "./forward-protocol.js";
import type { CallPlan, LeaderConnection, OpenCall } from "./leader-connection.js";

type Step = ForwardResponse["step"];

const NOTHING: Amount = { messages: 0, bytes: 0 };

function toReport(report: PullReport): CreditReport {
  const { response, leased = NOTHING, surrendered = NOTHING, refunded = NOTHING, ended, lastBytes, starved } = report;
  return { response: asBuffer(response), leased, surrendered, refunded, ended, lastBytes, starved };
}

function membershipOf(handle: string, call: OpenCall): Membership {
  const grant = (value: Amount): void => call.send({ case: "grant", value });
  return {
    handle,
    wake: (): void => grant(NOTHING),
    leave: (reason: "lost" | "stopped"): void => call.hangUp(reason === "lost"),
    remoteCredit: { grant, recall: (): void => call.send({ case: "recall", value: {} }) },
  };
}

export function joinRemote(connection: LeaderConnection, plan: CallPlan, account: CreditAccount): Promise<Membership> {
  return new Promise((resolve: (membership: Membership) => void, reject: (error: GantryError) => void): void => {
    let joined = false;
    const call: OpenCall = connection.begin(plan, {
      step: (step: Step): void => {
        if (step.case === "report") account.report(toReport(step.value));
        else if (step.case === "groupChanged") account.changed(step.value);
        else if (step.case === "answer") account.drained?.();
        else if (step.case === "joined") {
          joined = true;
          resolve(membershipOf(step.value, call));
        }
      },
      fail: (error: GantryError): void => (joined ? account.end(error) : reject(error)),
    });
  });
}

export async function* readRemote(
  connection: () => LeaderConnection,
  plan: CallPlan,
  signal: AbortSignal,
): AsyncGenerator<Buffer> {
  const items: Buffer[] = [];
  let end: GantryError | "complete" | undefined;
  let wake: (() => void) | undefined;
  const nudge = (): void => wake?.();
  const call = connection().begin(plan, {
    step: (step: Step): void => {
      if (step.case === "item") items.push(asBuffer(step.value));
      else if (step.case === "answer") end = "complete";
      nudge();
    },
    fail: (error: GantryError): void => {
      end = error;
      nudge();
    },
  });
  signal.addEventListener("abort", nudge);
  try {
    for (let taken = 0; !signal.aborted;) {
      const item = items.shift();
      if (item) {
        taken += itemCost(item);
        if (taken >= READ_WINDOW_BYTES / 8) {
          call.send({ case: "taken", value: taken });
          taken = 0;
        }
        yield item;
      } else if (end === "complete") return;
      else if (end) throw end;
      else await new Promise<void>((resolve: () => void): void => void (wake = resolve));
    }
  } finally {
    signal.removeEventListener("abort", nudge);
    call.hangUp();
  }
}

export function watchRemote(connection: LeaderConnection, plan: CallPlan, sink: CheckSink): () => void {
  let taken = 0;
  const confirm = (): void => {
    if (taken === 0 || !sink.hasRoom()) return;
    call.send({ case: "taken", value: taken });
    taken = 0;
  };
  const call: OpenCall = connection.begin(plan, {
    step: (step: Step): void => {
      if (step.case !== "item") return;
      taken += itemCost(step.value);
      sink.deliver(decode(CheckTransactionsResponseSchema, step.value));
      confirm();
    },
    fail: (error: GantryError): void => sink.end(error),
    tick: confirm,
  });
  return (): void => call.hangUp();
}
