import type { GantryError } from "../../common/model/errors.js";
import type { TopicRoute } from "../../common/rpc/client/route-cache.js";

/** What one producer knows of one topic. */
export class SendTopic {
  route: TopicRoute | undefined;
  /** Why the route could not be fetched. */
  routeError: GantryError | undefined;
  nextQueue: number = Math.floor(Math.random() * 1024);
  /** Order keys of sends that were refused at the call, until the caller can have seen that. */
  justFailed: Map<string, GantryError> | undefined;
  pendingSends: number = 0;
  idleTicks: number = 0;
  /** A send has failed that may yet be stored. Only on the same lane is a later send sure not to overtake it. */
  isPinned: boolean = false;

  constructor(
    readonly name: string,
    /** An encoded request with the topic and the transaction options. */
    readonly head: Buffer,
    /** Its sends may travel with those of other topics. A refusal ends that, since it holds up all of them. */
    public mayShare: boolean,
  ) {}
}
