/** A queue whose `shift` takes constant time at any length, which an array's does not. */
export class Fifo<Item> {
  private items: (Item | undefined)[] = [];
  private head: number = 0;

  get length(): number {
    return this.items.length - this.head;
  }

  push(item: Item): void {
    this.items.push(item);
  }

  peek(): Item | undefined {
    return this.head < this.items.length ? this.items[this.head] : undefined;
  }

  shift(): Item | undefined {
    if (this.head === this.items.length) return undefined;
    const item = this.items[this.head];
    this.items[this.head++] = undefined;
    if (this.head >= 1024 && this.head * 2 >= this.items.length) this.replace(this.toArray());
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
}
