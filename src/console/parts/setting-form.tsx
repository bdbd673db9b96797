/** Forms for the settings that the .proto files declare. A new setting appears here by itself. */
import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { currentValue, type Setting } from "../../common/model/settings.js";
import { settingText, type Texts } from "../data/setting-text.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton, notDone, textsOf } from "./action.js";
import { type Parent, Problem } from "./layout.js";

const CHANGE_NOTES: Record<Setting["change"], string> = {
  any: "",
  never: "; it cannot be changed later",
  "increase only": "; it can only grow",
};

export function Field({ label, help, children }: Parent & { label: string; help?: string }): VNode {
  return (
    <div class="field">
      <label>
        {label}
        {children}
      </label>
      {help && <small class="muted">{help}</small>}
    </div>
  );
}

function SettingField({ setting, current }: { setting: Setting; current: object | undefined }): VNode {
  const { key, label, help, kind, change, defaultValue } = setting;
  const text = settingText(setting, currentValue(setting, current ?? {}));
  const choices = kind === "boolean" ? ["false", "true"] : setting.choices;
  return (
    <Field label={label} help={help + CHANGE_NOTES[change]}>
      {choices.length > 0 ? (
        <select name={key}>
          {choices.map((choice) => (
            <option key={choice} selected={choice === text}>
              {choice}
            </option>
          ))}
        </select>
      ) : (
        <input
          name={key}
          defaultValue={current && text}
          placeholder={settingText(setting, defaultValue)}
          spellcheck={false}
          autocomplete="off"
        />
      )}
    </Field>
  );
}

/** With `current` it edits, and leaves out what is fixed at creation. */
export function SettingFields({
  settings,
  current,
  children,
}: Parent & { settings: readonly Setting[]; current?: object }): VNode {
  return (
    <div class="pair">
      {children}
      {settings
        .filter(({ change }) => !current || change !== "never")
        .map((setting) => (
          <SettingField key={setting.key} setting={setting} current={current} />
        ))}
    </div>
  );
}

type Losses = (texts: Texts) => Promise<readonly string[]>;

/** Says, as the fields are typed in, what the change would cost. */
function WithPreview({ losses, children }: Parent & { losses: Losses }): VNode {
  const [texts, setTexts] = useState<Texts>();
  const { value = [], error } = useQuery(async () => (texts ? losses(texts) : []), [texts]);
  return (
    <>
      <div
        onInput={(event) =>
          setTexts({ ...textsOf(new FormData(event.currentTarget.closest("form")!)), accept: undefined })
        }
      >
        {children}
      </div>
      {/* Text that is half typed is no error yet. Saving says what is wrong with it. */}
      {error && error.code !== "INVALID_ARGUMENT" && <Problem error={error} />}
      {value.length > 0 && (
        <div class="problem losses" role="status">
          {value.map((loss) => (
            <p key={loss}>This would {loss}.</p>
          ))}
          <label class="choice">
            <input type="checkbox" name="accept" /> I accept this
          </label>
        </div>
      )}
    </>
  );
}

interface EditProps extends Parent {
  name: string;
  allowed: boolean;
  losses: Losses;
  save: (texts: Texts) => Promise<unknown>;
}

export function EditSettings({ name, allowed, losses, save, children }: EditProps): VNode {
  const run = async (form: FormData): Promise<string> => {
    const texts = textsOf(form);
    if (!texts.accept && (await losses(texts)).length > 0)
      throw notDone("Nothing was changed.", "Read what it would cost, and tick the box to go on.");
    await save(texts);
    return `Saved the settings of ${name}.`;
  };
  return (
    <ActionButton allowed={allowed} label="Edit" verb="Save" title={`Settings of ${name}`} run={run}>
      <WithPreview losses={losses}>{children}</WithPreview>
    </ActionButton>
  );
}
