import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { Admin, type QueueMove } from "../../../gen/gantry/v1/admin_pb.js";
import { Edge } from "../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { call } from "../data/api.js";
import { count, sum, timestamp } from "../data/format.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton } from "../parts/action.js";
import { When } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { counted } from "../../common/util/count-text.js";

interface Props {
  topic: string;
  group: string;
}

const TARGETS = { time: "A time", earliest: "The earliest message", latest: "The end" };
const HOUR_MS = 3_600_000;

function effectOf({ fromOffset, toOffset }: QueueMove): string {
  if (fromOffset === toOffset) return "Stays";
  return toOffset < fromOffset ? `Back ${count(fromOffset - toOffset)}` : `Ahead ${count(toOffset - fromOffset)}`;
}

/** Both counts are upper bounds: offsets may have jumped, and a group may have finished some that it would pass. */
function summaryOf(moves: readonly QueueMove[]): string {
  const replayed = sum(moves, (move) => Math.max(0, Number(move.fromOffset - move.toOffset)));
  const skipped = sum(moves, (move) => Math.max(0, Number(move.toOffset - move.fromOffset)));
  const back = `Replays up to ${counted(replayed, "message")}`;
  if (skipped === 0) return `${back}, and skips none.`;
  return `${replayed > 0 ? `${back}, and skips` : "Skips"} up to ${counted(skipped, "message")}.`;
}

function SeekFields({ topic, group, shown }: Props & { shown: { current: readonly QueueMove[] | undefined } }): VNode {
  const [target, setTarget] = useState("time");
  const [time, setTime] = useState(() =>
    timestamp(Date.now() - HOUR_MS)
      .slice(0, 19)
      .replace(" ", "T"),
  );
  const preview = useQuery(async () => {
    const timeMs = new Date(time).getTime();
    if (target === "time" && !(timeMs >= 0))
      throw new GantryError("INVALID_ARGUMENT", "Give a whole date and time, from 1970 on.");
    const place =
      target === "time"
        ? { case: "timeMs" as const, value: BigInt(timeMs) }
        : { case: "edge" as const, value: target === "latest" ? Edge.LATEST : Edge.EARLIEST };
    return (await call(Admin.method.seekGroup, { topic, group, to: { place }, dryRun: true })).moves;
  }, [target, time]);
  shown.current = preview.error ? undefined : preview.value;
  return (
    <>
      <div class="pair">
        <label>
          Move to
          <select value={target} onChange={(event) => setTarget(event.currentTarget.value)}>
            {Object.entries(TARGETS).map(([value, label]) => (
              <option key={value} value={value}>
                {label}
              </option>
            ))}
          </select>
        </label>
        {target === "time" && (
          <label>
            In your time zone
            <input
              type="datetime-local"
              step={1}
              defaultValue={time}
              onInput={(event) => setTime(event.currentTarget.value)}
            />
          </label>
        )}
      </div>
      <When loaded={preview}>
        {(moves) => (
          <>
            <p>
              <strong>{summaryOf(moves)}</strong> Everything from the new offsets on is delivered, also what was
              acknowledged before. Current leases and retries are void.
            </p>
            <div class="card preview">
              <Table
                rows={moves}
                keyOf={({ queue }) => queue}
                columns={[
                  { title: "Queue", cell: ({ queue }) => queue },
                  { title: "From", count: (move) => move.fromOffset },
                  { title: "To", count: (move) => move.toOffset },
                  { title: "Effect", look: "number", cell: effectOf },
                ]}
              />
            </div>
          </>
        )}
      </When>
    </>
  );
}

export function Seek({ topic, group }: Props): VNode {
  const shown = useRef<readonly QueueMove[] | undefined>(undefined);
  // The seek uses the offsets of the preview, even if messages have been sent since.
  const seek = async (): Promise<string> => {
    if (!shown.current)
      throw new GantryError("INVALID_ARGUMENT", "There is no preview yet.", { hint: "Wait for it, then seek." });
    const queues = Object.fromEntries(shown.current.map(({ queue, toOffset }) => [queue, toOffset]));
    await call(Admin.method.seekGroup, { topic, group, to: { place: { case: "offsets", value: { queues } } } });
    return `Moved ${group}.`;
  };
  return (
    <ActionButton label="Seek" look="danger" title={`Seek ${group}`} run={seek}>
      <SeekFields topic={topic} group={group} shown={shown} />
    </ActionButton>
  );
}
