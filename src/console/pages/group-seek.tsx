import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { Admin, type QueueMove } from "../../../gen/gantry/v1/admin_pb.js";
import { Edge, type Position } from "../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { call } from "../data/api.js";
import { timestamp } from "../data/format.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton } from "../parts/action.js";
import { When } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { describeSeek } from "../../common/model/reports/outcomes.js";

interface Props {
  topic: string;
  group: string;
}

const TARGETS = { time: "A time", earliest: "The earliest message", latest: "The end" };
const HOUR_MS = 3_600_000;

type Place = Position["place"];

function placeOf(moves: readonly QueueMove[]): Place {
  const queues = Object.fromEntries(moves.map(({ queue, toOffset }) => [queue, toOffset]));
  return { case: "offsets", value: { $typeName: "gantry.v1.QueueOffsets", queues } };
}

function SeekFields({ topic, group, shown }: Props & { shown: { current: Place | undefined } }): VNode {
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
    const { moves } = await call(Admin.method.seekGroup, { topic, group, to: { place }, dryRun: true });
    // The end moves on, so a seek there uses the preview's offsets. An earlier place may reach held messages, which offsets cannot.
    const isEnd = target === "latest" || (target === "time" && timeMs > Date.now());
    return { moves, place: isEnd ? placeOf(moves) : place };
  }, [target, time]);
  shown.current = preview.error ? undefined : preview.value?.place;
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
        {({ moves }) => (
          <>
            <p>
              <strong>This {describeSeek(moves)}.</strong> Everything from the new offsets on is delivered, also what
              was acknowledged before. Current leases and retries are void.
            </p>
            <div class="card preview">
              <Table
                rows={moves}
                keyOf={({ queue }) => queue}
                columns={[
                  { title: "Queue", cell: ({ queue }) => queue },
                  { title: "From", count: (move) => move.fromOffset },
                  { title: "To", count: (move) => move.toOffset },
                  { title: "Replayed", count: (move) => move.effect?.replayed },
                  { title: "Skipped", count: (move) => move.effect?.skipped },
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
  const shown = useRef<Place | undefined>(undefined);
  const seek = async (): Promise<string> => {
    if (!shown.current)
      throw new GantryError("INVALID_ARGUMENT", "There is no preview yet.", { hint: "Wait for it, then seek." });
    await call(Admin.method.seekGroup, { topic, group, to: { place: shown.current } });
    return `Moved ${group}.`;
  };
  return (
    <ActionButton label="Seek" look="danger" title={`Seek ${group}`} run={seek}>
      <SeekFields topic={topic} group={group} shown={shown} />
    </ActionButton>
  );
}
