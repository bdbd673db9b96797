import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { Admin, type QueueMove } from "../../../gen/gantry/v1/admin_pb.js";
import { Edge, type Position } from "../../../gen/gantry/v1/message_pb.js";
import { LIMITS } from "../../common/model/limits.js";
import { call } from "../data/api.js";
import { parseQuantity, type Quantity } from "../data/setting-text.js";
import { parseTime, TimeField, timeText } from "../parts/time-field.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton, notDone } from "../parts/action.js";
import { type Parent, When } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { describeSeek } from "../../common/model/reports/outcomes.js";
import { may } from "../data/rights.js";

interface Props {
  topic: string;
  group: string;
}

const TARGETS = { time: "A time", earliest: "The earliest message", latest: "The end" };
const QUEUE: Quantity = { label: "Queue", unit: "count", max: LIMITS.queuesPerTopic };
const OFFSET: Quantity = { label: "Offset", unit: "count" };
const HOUR_MS = 3_600_000;

type Place = Position["place"];

interface Seeking {
  place: Place;
  /** Empty for all. */
  queues: number[];
}

function placeOf(moves: readonly Pick<QueueMove, "queue" | "toOffset">[]): Place {
  const queues = Object.fromEntries(moves.map(({ queue, toOffset }) => [queue, toOffset]));
  return { case: "offsets", value: { $typeName: "gantry.v1.QueueOffsets", queues } };
}

export function placeAt(target: string, time: string): Place {
  if (target === "time") return { case: "timeMs", value: parseTime(time) };
  return { case: "edge", value: target === "latest" ? Edge.LATEST : Edge.EARLIEST };
}

interface PositionProps extends Parent {
  label: string;
  targets?: Record<string, string>;
  target: string;
  onTarget: (target: string) => void;
  time?: string;
  onTime?: (time: string) => void;
}

/** The fields are named "target" and "time" in the form. */
export function PositionFields({
  label,
  targets = TARGETS,
  target,
  onTarget,
  time,
  onTime,
  children,
}: PositionProps): VNode {
  return (
    <div class="pair">
      <label>
        {label}
        <select name="target" value={target} onChange={(event) => onTarget(event.currentTarget.value)}>
          {Object.entries(targets).map(([value, words]) => (
            <option key={value} value={value}>
              {words}
            </option>
          ))}
        </select>
      </label>
      {target === "time" && <TimeField text={time} onText={onTime} />}
      {children}
    </div>
  );
}

function offsetPlace([queue]: readonly number[], offset: string): Place {
  if (queue === undefined || offset === "") throw notDone("Give a queue and an offset in it.");
  return placeOf([{ queue, toOffset: BigInt(parseQuantity(OFFSET, offset)) }]);
}

function SeekFields({ topic, group, shown }: Props & { shown: { current: Seeking | undefined } }): VNode {
  const [target, setTarget] = useState("time");
  const [time, setTime] = useState(() => timeText(Date.now() - HOUR_MS));
  const [queue, setQueue] = useState("");
  const [offset, setOffset] = useState("");
  const preview = useQuery(async () => {
    const queues = queue === "" ? [] : [parseQuantity(QUEUE, queue)];
    const place = target === "offset" ? offsetPlace(queues, offset) : placeAt(target, time);
    const { moves } = await call(Admin.method.seekGroup, { topic, group, to: { place }, queues, dryRun: true });
    // New messages move the end, so a seek to the end uses the preview's offsets and skips no more than it showed.
    // An earlier place is sent as it is, because it may reach held messages that offsets cannot.
    const isEnd = target === "latest" || (place.case === "timeMs" && place.value > Date.now());
    return { moves, queues, place: isEnd ? placeOf(moves) : place };
  }, [target, time, queue, offset]);
  shown.current = preview.error ? undefined : preview.value;
  return (
    <>
      <PositionFields
        label="Move to"
        targets={{ ...TARGETS, offset: "An offset" }}
        target={target}
        onTarget={setTarget}
        time={time}
        onTime={setTime}
      >
        {target === "offset" && (
          <label>
            {OFFSET.label}
            <input
              inputMode="numeric"
              defaultValue={offset}
              onInput={(event) => setOffset(event.currentTarget.value.trim())}
            />
          </label>
        )}
        <label key="queue">
          {QUEUE.label}
          <input
            inputMode="numeric"
            placeholder={target === "offset" ? "" : "All"}
            onInput={(event) => setQueue(event.currentTarget.value.trim())}
          />
        </label>
      </PositionFields>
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
  const shown = useRef<Seeking | undefined>(undefined);
  const seek = async (): Promise<string> => {
    if (!shown.current) throw notDone("There is no preview yet.", "Wait for it, then seek.");
    await call(Admin.method.seekGroup, {
      topic,
      group,
      to: { place: shown.current.place },
      queues: shown.current.queues,
    });
    return `Moved ${group}.`;
  };
  return (
    <ActionButton
      allowed={may("admin", { topic, group })}
      label="Seek"
      look="danger"
      title={`Seek ${group}`}
      run={seek}
    >
      <SeekFields topic={topic} group={group} shown={shown} />
    </ActionButton>
  );
}
