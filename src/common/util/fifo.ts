const COMPACT_ITEMS_MIN = 256;

/** A first-in, first-out list. An array's `shift` is linear once the array is large. */
export class Fifo<Item> {
  private items: (Item | undefined)[] = [];
  private head: number = 0;
  private tail: number = 0;

  get size(): number {
    return this.tail - this.head;
  }

  push(item: Item): void {
    this.items[this.tail++] = item;
  }

  at(index: number): Item | undefined {
    return index < this.size ? this.items[this.head + index] : undefined;
  }

  shift(): Item | undefined {
    if (this.size === 0) return undefined;
    const item = this.items[this.head];
    this.items[this.head++] = undefined;
    // Thousands of lists hold one item now and then. Starting again at index 0 keeps their arrays small.
    if (this.head === this.tail && this.items.length < COMPACT_ITEMS_MIN) this.head = this.tail = 0;
    else if (this.head >= COMPACT_ITEMS_MIN && this.head * 2 >= this.tail) this.replace(this.toArray());
    return item;
  }

  /** Overwrites the first items. There must be at least as many. */
  replaceFirst(items: readonly Item[]): void {
    for (let index = 0; index < items.length; index++) this.items[this.head + index] = items[index];
  }

  toArray(): Item[] {
    return this.items.slice(this.head, this.tail) as Item[];
  }

  /** Takes the array over. */
  replace(items: Item[]): void {
    this.items = items;
    this.head = 0;
    this.tail = items.length;
  }

  clear(): void {
    this.replace([]);
  }
}
