import type { VNode } from "preact";
import { GantryError } from "../../common/model/errors.js";
import { localTime } from "../data/format.js";

/** As a `TimeField` holds it. */
export function timeText(timeMs: number): string {
  return localTime(timeMs).slice(0, 19).replace(" ", "T");
}

export function parseTime(text: string): bigint {
  const timeMs = new Date(text).getTime();
  if (timeMs >= 0) return BigInt(timeMs);
  throw new GantryError("INVALID_ARGUMENT", "Give a whole date and time, from 1970 on.");
}

/** Its name in the form is "time". */
export function TimeField({ text, onText }: { text?: string; onText?: (text: string) => void }): VNode {
  return (
    <label>
      Time in {Intl.DateTimeFormat().resolvedOptions().timeZone}
      <input
        type="datetime-local"
        name="time"
        step={1}
        defaultValue={text ?? timeText(Date.now())}
        onInput={(event) => onText?.(event.currentTarget.value)}
      />
    </label>
  );
}
