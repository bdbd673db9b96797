import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import { type Count, count, UNKNOWN } from "../data/format.js";

interface Column<Row> {
  readonly title: string;
  readonly cell: (row: Row) => ComponentChildren;
  /** "fill" takes the room that is left and cuts what does not fit; "wrap" shows all of it. */
  readonly look?: "number" | "fill" | "wrap" | "buttons";
}

interface CountColumn<Row> {
  readonly title: string;
  readonly count: (row: Row) => Count | undefined;
}

interface TableProps<Row> {
  rows: readonly Row[];
  columns: readonly (Column<Row> | CountColumn<Row>)[];
  keyOf: (row: Row) => string | number;
  selected?: string;
  empty?: VNode;
}

const ROWS_AT_A_TIME = 200;

/** A zero is shown in a muted colour. */
function countCell(value: Count | undefined): ComponentChildren {
  return value ? count(value) : <span class="muted">{value === undefined ? UNKNOWN : 0}</span>;
}

function asColumn<Row>(column: Column<Row> | CountColumn<Row>): Column<Row> {
  return "cell" in column
    ? column
    : { title: column.title, look: "number", cell: (row) => countCell(column.count(row)) };
}

export function Table<Row>({ rows, columns: given, keyOf, selected, empty }: TableProps<Row>): VNode {
  const [shown, setShown] = useState(ROWS_AT_A_TIME);
  const columns = given.map(asColumn);
  if (rows.length === 0 && empty) return empty;
  return (
    <div class="table">
      <table>
        <thead>
          <tr>
            {columns.map(({ title, look }) => (
              <th key={title} scope="col" class={look}>
                <span>{title}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.slice(0, shown).map((row) => (
            <tr key={keyOf(row)} class={keyOf(row) === selected ? "selected" : undefined}>
              {columns.map(({ title, cell, look }) => (
                <td key={title} class={look}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {rows.length > shown && (
        <footer>
          {count(shown)} of {count(rows.length)}
          <button onClick={() => setShown(shown + ROWS_AT_A_TIME)}>Show more</button>
        </footer>
      )}
    </div>
  );
}
