import type { ServerHttp2Stream } from "node:http2";

/** Holds a batch of small messages, or a body of 1 MiB with its other fields. Slicing that costs a tenth of the rate. */
export const WHOLE_WRITE_BYTES_MAX: number = (1024 + 128) * 1024;
const SLICE_BYTES = 256 * 1024;

type Written = (error?: Error | null) => void;

/**
 * Makes a stream write large responses in slices. Node reads nothing from a connection while a write is under way, so on
 * a slow link one response would keep acknowledgements waiting until their leases had run out. The caller must wait for
 * a large write before it makes the next, so only the last part of a response may be large. `progressed` is called as
 * each slice leaves.
 */
export function sliceLargeWrites(stream: ServerHttp2Stream, progressed: () => void): void {
  if (Object.hasOwn(stream, "write")) return;
  const write: (bytes: Buffer, written: Written) => boolean = stream.write.bind(stream);
  const writeSlices = (bytes: Buffer, written: Written): boolean =>
    !stream.writableEnded &&
    write(bytes.subarray(0, SLICE_BYTES), (error?: Error | null): void => {
      if (!error) progressed();
      if (error || bytes.length <= SLICE_BYTES) written(error);
      // The turn of the event loop in between is when the connection is read.
      else setImmediate(writeSlices, bytes.subarray(SLICE_BYTES), written);
    });
  stream.write = ((bytes: Buffer, written: Written): boolean =>
    (bytes.length > WHOLE_WRITE_BYTES_MAX ? writeSlices : write)(bytes, written)) as ServerHttp2Stream["write"];
}
