import { promisify } from "node:util";
import { unzip } from "node:zlib";
import { GantryError } from "../../../model/errors.js";
import { malformed } from "../../../model/encoding/wire.js";

const ignore = (): void => undefined;

/** Unpacks compressed requests one at a time, since zlib shares its threads with the disk. Connections take turns. */
export class Decompressor {
  private last: Promise<void> = Promise.resolve();
  private readonly lastOf: WeakMap<object, Promise<void>> = new WeakMap();

  /** `packed` is gzip or deflate. It is not touched if it is no longer `wanted` when its turn comes. */
  expand(connection: object, packed: Buffer, bytesMax: number, wanted: () => boolean): Promise<Buffer> {
    const run = async (): Promise<Buffer> => {
      if (!wanted()) throw new GantryError("CANCELLED", "The call has ended.");
      return promisify(unzip)(packed, { maxOutputLength: bytesMax }).catch((caught: unknown): never => {
        if (!(caught instanceof RangeError)) throw malformed("they do not decompress");
        const reason = `A compressed request expands past the limit of ${bytesMax.toLocaleString("en-US")} bytes.`;
        throw new GantryError("LIMIT_EXCEEDED", reason, { hint: "Send less at once." });
      });
    };
    const expanded = (this.lastOf.get(connection) ?? Promise.resolve()).then((): Promise<Buffer> => {
      const turn = this.last.then(run);
      this.last = turn.then(ignore, ignore);
      return turn;
    });
    this.lastOf.set(connection, expanded.then(ignore, ignore));
    return expanded;
  }
}
