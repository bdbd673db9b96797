import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { Admin, type QueueMove } from "../../../gen/gantry/v1/admin_pb.js";
import { Edge, type Position } from "../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../common/model/errors.js";
import { call } from "../data/api.js";
import { parseTime, TimeField, timeText } from "../parts/time-field.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton } from "../parts/action.js";
import { When } from "../parts/layout.js";
import { Table } from "../parts/table.js";
import { describeSeek } from "../../common/model/reports/outcomes.js";
import { may } from "../data/rights.js";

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

export function placeAt(target: string, time: string): Place {
  if (target === "time") return { case: "timeMs", value: parseTime(time) };
  return { case: "edge", value: target === "latest" ? Edge.LATEST : Edge.EARLIEST };
}

interface PositionProps {
  label: string;
  target: string;
  onTarget: (target: string) => void;
  time?: string;
  onTime?: (time: string) => void;
}

/** Their names in the form are "target" and "time". */
export function PositionFields({ label, target, onTarget, time, onTime }: PositionProps): VNode {
  return (
    <div class="pair">
      <label>
        {label}
        <select name="target" value={target} onChange={(event) => onTarget(event.currentTarget.value)}>
          {Object.entries(TARGETS).map(([value, words]) => (
            <option key={value} value={value}>
              {words}
            </option>
          ))}
        </select>
      </label>
      {target === "time" && <TimeField text={time} onText={onTime} />}
    </div>
  );
}

function SeekFields({ topic, group, shown }: Props & { shown: { current: Place | undefined } }): VNode {
  const [target, setTarget] = useState("time");
  const [time, setTime] = useState(() => timeText(Date.now() - HOUR_MS));
  const preview = useQuery(async () => {
    const place = placeAt(target, time);
    const { moves } = await call(Admin.method.seekGroup, { topic, group, to: { place }, dryRun: true });
    // The end moves on, so a seek there uses the preview's offsets. An earlier place may reach held messages, which offsets cannot.
    const isEnd = target === "latest" || (place.case === "timeMs" && place.value > Date.now());
    return { moves, place: isEnd ? placeOf(moves) : place };
  }, [target, time]);
  shown.current = preview.error ? undefined : preview.value?.place;
  return (
    <>
      <PositionFields label="Move to" target={target} onTarget={setTarget} time={time} onTime={setTime} />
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
