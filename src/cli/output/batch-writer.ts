import { write } from "./output.js";

const BATCH_ITEMS = 1000;
const BATCH_BYTES = 1024 * 1024;

/** Gathers what arrives within one turn of the event loop into one write to stdout. */
export class BatchWriter<Item> {
  private items: Item[] = [];
  private bytes: number = 0;
  private scheduled: boolean = false;
  private written: Promise<void> = Promise.resolve();
  private writing: number = 0;

  constructor(
    private readonly format: (items: Item[]) => string | Uint8Array,
    private readonly onFailure: (error: Error) => void,
  ) {}

  /** False asks the caller to await `flush` before adding more. */
  add(item: Item, bytes: number = 0): boolean {
    this.items.push(item);
    this.bytes += bytes;
    if (!this.scheduled) {
      this.scheduled = true;
      setImmediate(() => {
        this.scheduled = false;
        this.flush().catch(this.onFailure);
      });
    }
    return this.writing === 0 && this.items.length < BATCH_ITEMS && this.bytes < BATCH_BYTES;
  }

  /** Resolves once everything added so far is written. After one failure, it always rejects. */
  flush(): Promise<void> {
    if (this.items.length === 0) return this.written;
    const items = this.items;
    this.items = [];
    this.bytes = 0;
    this.writing++;
    this.written = this.written.then(() => write(this.format(items))).finally(() => this.writing--);
    return this.written;
  }
}
