import type { EncodedResponse } from "../../common/model/encoding/wire.js";
import type { GantryError } from "../../common/model/errors.js";

/** A stream of encoded responses to one caller. Fronts provide it. */
export interface ResponseStream {
  readonly closed: boolean;
  /** False while the caller is behind with reading. Writing is then still possible, but adds to its buffer. */
  hasRoom(): boolean;
  /** The caller has stopped answering, and has no room until it answers again. */
  readonly silent?: boolean;
  /** A silent caller is not given up for as long as `mayStay` returns true. */
  keepWhile?(mayStay: (silentMs: number) => boolean): void;
  write(response: EncodedResponse): void;
  end(error?: GantryError): void;
  /** `listener` runs each time that room comes back. */
  onRoom(listener: () => void): void;
  /** `listener` runs once, and at once if the stream is closed. "lost" means that the caller went. */
  onClose(listener: (cause: "ended" | "lost") => void): void;
}
