export interface Figure {
  name: string;
  unit: string;
  median: number;
  min: number;
  max: number;
  /** One for each round, in order. */
  values: number[];
}

/** The figures of one scenario, in the order in which they first came up. */
export class Figures {
  private readonly byName: Map<string, { unit: string; values: number[] }> = new Map();

  add(name: string, value: number, unit: string): void {
    this.byName.set(name, { unit, values: [...(this.byName.get(name)?.values ?? []), value] });
  }

  summarize(): Figure[] {
    return Array.from(this.byName, ([name, { unit, values }]): Figure => {
      const sorted = values.toSorted((a, b) => a - b);
      const middle = (sorted.length - 1) / 2;
      const median = ((sorted[Math.floor(middle)] ?? NaN) + (sorted[Math.ceil(middle)] ?? NaN)) / 2;
      return { name, unit, median, min: Math.min(...values), max: Math.max(...values), values };
    });
  }
}

export function formatNumber(value: number): string {
  return Number.isNaN(value) ? "n/a" : value.toLocaleString("en-US", { maximumSignificantDigits: 3 });
}

export function formatFigures(figures: readonly Figure[]): string {
  const head = ["Figure", "Median", "Lowest", "Highest", "Unit"];
  const rows = figures.map(({ name, median, min, max, unit }) => [name, ...[median, min, max].map(formatNumber), unit]);
  return formatTable(head, rows, (column) => column >= 1 && column <= 3);
}

/** A Markdown table that also lines up in a terminal. */
export function formatTable(head: string[], rows: string[][], isNumeric: (column: number) => boolean): string {
  const widths = head.map((_, column) => Math.max(...[head, ...rows].map((row) => row[column]?.length ?? 0)));
  const line = (cells: string[]): string => {
    const padded = widths.map((width, column) =>
      isNumeric(column) ? cells[column]?.padStart(width) : cells[column]?.padEnd(width),
    );
    return `| ${padded.join(" | ")} |`;
  };
  return [head, widths.map((width) => "-".repeat(width)), ...rows].map(line).join("\n");
}
