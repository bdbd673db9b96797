/** A first-in, first-out list. An array's `shift` is linear once the array is large. */
export class Fifo<Item> {
  private items: (Item | undefined)[] = [];
  private head: number = 0;

  get size(): number {
    return this.items.length - this.head;
  }

  push(item: Item): void {
    this.items.push(item);
  }

  at(index: number): Item | undefined {
    return this.items[this.head + index];
  }

  shift(): Item | undefined {
    if (this.size === 0) return undefined;
    const item = this.items[this.head];
    this.items[this.head++] = undefined;
    if (this.head >= 256 && this.head * 2 >= this.items.length) this.replace(this.toArray());
    return item;
  }

  toArray(): Item[] {
    return this.items.slice(this.head) as Item[];
  }

  /** Takes the array over. */
  replace(items: Item[]): void {
    this.items = items;
    this.head = 0;
  }

  clear(): void {
    this.replace([]);
  }
}
