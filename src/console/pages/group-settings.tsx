import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { Admin, FilterParts } from "../../../gen/gantry/v1/admin_pb.js";
import type { Group } from "../../../gen/gantry/v1/group_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { groupLosses } from "../../common/model/reports/update-losses.js";
import { GROUP_SETTINGS, protoFields } from "../../common/model/settings.js";
import { call } from "../data/api.js";
import { may, mayCreateGroups } from "../data/rights.js";
import { go, groupLink, link } from "../data/route.js";
import { changedSettings, type Texts } from "../data/setting-text.js";
import { ActionButton, field, listIn, textsOf } from "../parts/action.js";
import { Card, Facts } from "../parts/layout.js";
import { settingFacts } from "../parts/setting-facts.js";
import { EditSettings, Field, SettingFields } from "../parts/setting-form.js";
import { UserText } from "../parts/text.js";
import { placeAt, PositionFields } from "./group-seek.js";
import type { Filter } from "../../../gen/gantry/v1/message_pb.js";

function changesIn(texts: Texts, current: object): Record<string, unknown> {
  const changes = changedSettings(GROUP_SETTINGS, texts, current);
  return protoFields(GROUP_SETTINGS, ({ key }) => changes[key]);
}

function tagsText(filter: Filter | undefined): string {
  return filter?.tags.join(", ") ?? "";
}

/** Each part of the filter is undefined unless it was edited. */
function filterIn({ tags = "", sql = "" }: Texts, current?: Filter): { tags?: string[]; sql?: string } {
  return {
    tags: tags === tagsText(current) ? undefined : listIn(tags),
    sql: sql === (current?.sql ?? "") ? undefined : sql.trim(),
  };
}

function FilterFields({ filter }: { filter?: Filter }): VNode {
  return (
    <>
      <Field label="Tags" help="only messages with one of these, with commas between">
        <input name="tags" defaultValue={tagsText(filter)} placeholder="Any" />
      </Field>
      <Field label="Filter" help="an SQL condition, such as region = 'eu'">
        <textarea name="sql" class="mono" rows={1} defaultValue={filter?.sql} placeholder="None" spellcheck={false} />
      </Field>
    </>
  );
}

function StartFields(): VNode {
  const [target, setTarget] = useState("earliest");
  return <PositionFields label="Start at" target={target} onTarget={setTarget} />;
}

/** Without a topic, it asks for one. */
export function CreateGroup({ topic: given }: { topic?: string }): VNode {
  const create = async (form: FormData): Promise<string> => {
    const [topic, name, texts] = [given ?? field(form, "topic").trim(), field(form, "name").trim(), textsOf(form)];
    const start = { place: placeAt(field(form, "target"), field(form, "time")) };
    const group = { ...changesIn(texts, {}), topic, name, start, filter: filterIn(texts) };
    // This refuses a mistyped topic, which the server might otherwise create.
    await call(NameServer.method.getRoute, { topic });
    const { created } = await call(Admin.method.createGroup, { group });
    go(groupLink(topic, name));
    return created ? `Created the group ${name}.` : `The group ${name} was there already.`;
  };
  return (
    <ActionButton
      allowed={mayCreateGroups(given)}
      label="Create group"
      verb="Create"
      title={given ? `Create a group of ${given}` : "Create a group"}
      run={create}
    >
      <div class="pair">
        <Field label="Name">
          <input name="name" required placeholder="billing" autocomplete="off" />
        </Field>
        {!given && (
          <Field label="Topic">
            <input name="topic" required placeholder="orders" />
          </Field>
        )}
      </div>
      <StartFields />
      <SettingFields settings={GROUP_SETTINGS}>
        <FilterFields />
      </SettingFields>
    </ActionButton>
  );
}

function Edit({ group }: { group: Group }): VNode {
  const { topic, name } = group;
  const losses = async (texts: Texts): Promise<string[]> => {
    const { tags, sql } = filterIn(texts, group.filter);
    const change = { ...changedSettings(GROUP_SETTINGS, texts, group), tags, filter: sql };
    const { group: now, status } = await call(Admin.method.describeGroup, { topic, group: name });
    const hasBacklog = status!.queues.some((queue) => queue.oldestStoredAtMs);
    const limits = { tags: now!.filter?.tags ?? [], filter: now!.filter?.sql, maxIdleMs: Number(now!.maxIdleMs ?? 0) };
    return groupLosses({ name, topic, hasBacklog, ...limits }, change);
  };
  const save = (texts: Texts): Promise<unknown> => {
    const filter = filterIn(texts, group.filter);
    const filterParts = (filter.tags ? FilterParts.TAGS : 0) | (filter.sql === undefined ? 0 : FilterParts.SQL);
    const changes = { ...changesIn(texts, group), ...(filterParts > 0 && { filter }) };
    return call(Admin.method.updateGroup, { group: { ...changes, topic, name }, filterParts });
  };
  return (
    <EditSettings name={name} allowed={may("admin", { topic, group: name })} losses={losses} save={save}>
      <SettingFields settings={GROUP_SETTINGS} current={group}>
        <FilterFields filter={group.filter} />
      </SettingFields>
    </EditSettings>
  );
}

export function GroupSettings({ group }: { group: Group }): VNode {
  const { topic, name, filter } = group;
  const remove = async (): Promise<string> => {
    await call(Admin.method.deleteGroup, { topic, group: name });
    go(link(["groups"]));
    return `Deleted the group ${name}.`;
  };
  const action = (
    <ActionButton
      allowed={may("admin", { topic, group: name })}
      label="Delete group"
      look="danger"
      title={`Delete ${name}?`}
      typed={name}
      run={remove}
    >
      <p>Its progress and its dead letters are removed for good. The topic keeps its messages.</p>
    </ActionButton>
  );
  return (
    <Card
      title="Settings"
      actions={
        <>
          <Edit group={group} />
          {action}
        </>
      }
    >
      <div class="padded">
        <Facts
          of={{
            Tags: <UserText text={tagsText(filter) || "Any"} />,
            Filter: <UserText text={filter?.sql || "None"} />,
            ...settingFacts(GROUP_SETTINGS, group),
          }}
        />
      </div>
    </Card>
  );
}
