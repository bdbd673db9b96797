// What reading a topic and consuming in a group have in common.
import { formatDuration } from "../../../common/model/quantities.js";
import type { Client, GroupMode, GroupOrder } from "../../../client/index.js";
import type { ClientOptions } from "../../client.js";
import type { MessageFormat } from "../../output/message-output.js";
import type { FilterOptions } from "../../options.js";
import { note } from "../../output/output.js";
import type { Start } from "../../time.js";

export interface ConsumeFlags extends ClientOptions, FilterOptions, MessageFormat {
  group?: string;
  queue?: number;
  from?: Start;
  until?: Start;
  count?: number;
  idle?: number;
  follow?: boolean;
  preferReplica?: string;
  member?: string;
  emit?: string;
  mode?: GroupMode;
  order?: GroupOrder;
}

const PROBE_MS = 1000;
const WARNING_INTERVAL_MS = 10_000;

/** Reports the errors that the SDK retries, without flooding the screen. */
export class Warnings {
  private lastAtMs: number | undefined;
  private pending: NodeJS.Immediate | undefined;

  readonly hear: (error: Error) => void = (error) => {
    if (this.lastAtMs !== undefined && performance.now() - this.lastAtMs < WARNING_INTERVAL_MS) return;
    this.lastAtMs = performance.now();
    // The SDK also reports a fatal error here. The delay lets `dropPending` keep that from being printed twice.
    this.pending = setImmediate(() => note(`warning: ${error.message}`));
  };

  dropPending(): void {
    clearImmediate(this.pending);
  }

  /** After a warning, throws unless the server answers. `--idle` must not report a lost server as a quiet topic. */
  async requireServer(client: Client, topic: string | string[]): Promise<void> {
    if (this.lastAtMs === undefined) return;
    const limits = { timeoutMs: PROBE_MS };
    await (typeof topic === "string"
      ? client.admin.describeTopic(topic, limits)
      : client.admin.describeCluster(limits));
  }
}

export function noteWaiting({ idle }: ConsumeFlags): void {
  if (!process.stderr.isTTY) return;
  note(
    `Waiting for messages. Ctrl-C stops${idle === undefined ? "" : `, and so does ${formatDuration(idle)} without one`}.`,
  );
}
