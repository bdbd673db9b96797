/** Memory that several maps take together. */
export interface Footprint {
  bytes: number;
}

/** A map that keeps a footprint up to date. A value's size must not change while it is in the map. */
export class CountedMap<Key, Value> extends Map<Key, Value> {
  constructor(
    private readonly footprint: Footprint,
    private readonly bytesOf: (value: Value) => number,
  ) {
    super();
  }

  override set(key: Key, value: Value): this {
    this.uncount(key);
    this.footprint.bytes += this.bytesOf(value);
    return super.set(key, value);
  }

  override delete(key: Key): boolean {
    this.uncount(key);
    return super.delete(key);
  }

  override clear(): void {
    for (const key of this.keys()) this.delete(key);
  }

  private uncount(key: Key): void {
    const value = this.get(key);
    if (value !== undefined) this.footprint.bytes -= this.bytesOf(value);
  }
}
