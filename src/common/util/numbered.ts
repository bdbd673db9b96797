const PAGE_ITEMS = 256;

interface Page<Item> {
  readonly index: number;
  readonly items: (Item | undefined)[];
  count: number;
}

/**
 * A map for items that are added in rising order of their numbers, such as leases. Thousands come and go each
 * millisecond, and a Map would spend its time rehashing; here only one in 256 touches one.
 */
export class Numbered<Item> {
  size: number = 0;
  private readonly pages: Map<number, Page<Item>> = new Map();
  private recent: Page<Item> | undefined;

  set(number: number, item: Item): void {
    let page = this.pageOf(number);
    if (!page) {
      const index = Math.floor(number / PAGE_ITEMS);
      page = this.recent = { index, items: new Array<Item | undefined>(PAGE_ITEMS).fill(undefined), count: 0 };
      this.pages.set(index, page);
    }
    page.items[number & (PAGE_ITEMS - 1)] = item;
    page.count++;
    this.size++;
  }

  get(number: number): Item | undefined {
    return this.pageOf(number)?.items[number & (PAGE_ITEMS - 1)];
  }

  delete(number: number): void {
    const page = this.pageOf(number);
    if (page?.items[number & (PAGE_ITEMS - 1)] === undefined) return;
    page.items[number & (PAGE_ITEMS - 1)] = undefined;
    this.size--;
    if (--page.count > 0) return;
    this.pages.delete(page.index);
    this.recent = undefined;
  }

  /** In rising order. Items may be deleted on the way. */
  *values(): Generator<Item> {
    for (const { items } of this.pages.values()) for (const item of items) if (item !== undefined) yield item;
  }

  private pageOf(number: number): Page<Item> | undefined {
    const index = Math.floor(number / PAGE_ITEMS);
    return this.recent?.index === index ? this.recent : (this.recent = this.pages.get(index));
  }
}
