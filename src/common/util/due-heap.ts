interface Due<Item> {
  readonly dueMs: number;
  readonly item: Item;
}

const POPS_MIN = 64;

/** Items by due time. Nothing is removed directly: entries for which `isLive` is false are skipped and swept out. */
export class DueHeap<Item> {
  private nodes: Due<Item>[] = [];
  private sweepAt: number = 1024;

  constructor(private readonly isLive: (item: Item, dueMs: number) => boolean) {}

  /** Infinity when empty. */
  get nextDueMs(): number {
    // When most have died at once, as when an operator retries them all, a sweep is much quicker than popping each.
    let popsLeft = POPS_MIN + (this.nodes.length >> 4);
    while (this.nodes[0] && !this.isLive(this.nodes[0].item, this.nodes[0].dueMs)) {
      if (popsLeft-- > 0) this.pop();
      else this.sweep();
    }
    return this.nodes[0]?.dueMs ?? Infinity;
  }

  push(dueMs: number, item: Item): void {
    if (this.nodes.length >= this.sweepAt) this.sweep();
    let index = this.nodes.length;
    for (let parent = (index - 1) >> 1; index > 0 && this.nodes[parent]!.dueMs > dueMs; parent = (index - 1) >> 1) {
      this.nodes[index] = this.nodes[parent]!;
      index = parent;
    }
    this.nodes[index] = { dueMs, item };
  }

  takeDue(nowMs: number): Item | undefined {
    return this.nextDueMs <= nowMs ? this.pop() : undefined;
  }

  private pop(): Item {
    const { nodes } = this;
    const top = nodes[0]!;
    const last = nodes.pop()!;
    if (nodes.length > 0) this.sink(last, 0);
    return top.item;
  }

  /** Puts a node at `index`, or as far below as it belongs. */
  private sink(node: Due<Item>, index: number): void {
    const { nodes } = this;
    for (let child = index * 2 + 1; child < nodes.length; child = index * 2 + 1) {
      if (child + 1 < nodes.length && nodes[child + 1]!.dueMs < nodes[child]!.dueMs) child++;
      if (nodes[child]!.dueMs >= node.dueMs) break;
      nodes[index] = nodes[child]!;
      index = child;
    }
    nodes[index] = node;
  }

  private sweep(): void {
    const nodes = (this.nodes = this.nodes.filter(({ item, dueMs }) => this.isLive(item, dueMs)));
    for (let index = (nodes.length >> 1) - 1; index >= 0; index--) this.sink(nodes[index]!, index);
    this.sweepAt = Math.max(1024, nodes.length * 2);
  }
}
