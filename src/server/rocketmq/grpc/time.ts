import type { Duration } from "@bufbuild/protobuf/wkt";

/** The fields that Duration and Timestamp share. */
export type Time = Pick<Duration, "seconds" | "nanos">;

export function toMs({ seconds, nanos }: Time): number {
  return Number(seconds) * 1000 + Math.ceil(nanos / 1e6);
}

export function fromMs(ms: number): Time {
  return { seconds: BigInt(Math.floor(ms / 1000)), nanos: (ms % 1000) * 1e6 };
}
