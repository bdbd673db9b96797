import type { VNode } from "preact";
import { may } from "../data/rights.js";
import { parseQuantity, type Quantity, quantityText } from "../data/setting-text.js";
import { ActionButton, field } from "./action.js";
import { Card, Facts } from "./layout.js";
import { Field } from "./setting-form.js";

interface Props<Key extends string> {
  title: string;
  fields: Record<Key, Quantity & { help: string }>;
  values: NoInfer<Partial<Record<Key, bigint>>>;
  /** Is given only what was edited. */
  save: (changes: NoInfer<Partial<Record<Key, bigint>>>) => Promise<unknown>;
}

/** A few numbers that the cluster's admin may edit, such as a quota. */
export function QuantitiesCard<Key extends string>({ title, fields, values, save }: Props<Key>): VNode {
  const rows = (Object.keys(fields) as Key[]).map((key) => ({
    key,
    ...fields[key],
    text: quantityText(fields[key], Number(values[key] ?? 0)),
  }));
  const run = async (form: FormData): Promise<string> => {
    const changes: Partial<Record<Key, bigint>> = {};
    for (const row of rows) {
      if (field(form, row.key) !== row.text) changes[row.key] = BigInt(parseQuantity(row, field(form, row.key)));
    }
    await save(changes);
    return "Saved.";
  };
  const edit = (
    <ActionButton allowed={may("admin")} label="Edit" verb="Save" title={title} run={run}>
      {rows.map(({ key, label, help, zeroWord, text }) => (
        <Field key={key} label={label} help={`${help}, or ${zeroWord}`}>
          <input name={key} required defaultValue={text} autocomplete="off" />
        </Field>
      ))}
    </ActionButton>
  );
  return (
    <Card title={title} actions={edit}>
      <div class="padded">
        <Facts of={Object.fromEntries(rows.map(({ label, text }) => [label, text]))} />
      </div>
    </Card>
  );
}
