import type { VNode } from "preact";
import { useState } from "preact/hooks";
import {
  Access,
  type Credential,
  CredentialKind,
  type Principal,
  Right,
  type Rule,
} from "../../../gen/gantry/v1/access_pb.js";
import { describeRule } from "../../common/model/access/rights.js";
import { idOfToken } from "../../common/model/access/tokens.js";
import { call } from "../data/api.js";
import { timestamp, wait } from "../data/format.js";
import { may } from "../data/rights.js";
import { go, link } from "../data/route.js";
import { session } from "../data/session.js";
import { parseQuantity } from "../data/setting-text.js";
import { useQuery } from "../data/use-query.js";
import { ActionButton, field } from "../parts/action.js";
import { CopyButton } from "../parts/copy-button.js";
import { Badge, Card, Empty, PageFrame, When } from "../parts/layout.js";
import { QuantitiesCard } from "../parts/quantities-card.js";
import { Field } from "../parts/setting-form.js";
import { Table } from "../parts/table.js";
import { UserText } from "../parts/text.js";

const RIGHTS = {
  [Right.INSPECT]: "inspect: see settings and counts, and no message",
  [Right.SEND]: "send",
  [Right.CONSUME]: "consume",
  [Right.ADMIN]: "admin: create, change and delete, and all the others",
};

const KINDS: Partial<Record<CredentialKind, string>> = {
  [CredentialKind.TOKEN]: "Token",
  [CredentialKind.ACCESS_KEY]: "Access key",
  [CredentialKind.CERTIFICATE]: "Certificate",
};

const QUOTA = {
  messagesPerSecond: {
    label: "Messages a second",
    unit: "count",
    zeroWord: "unlimited",
    help: "how many it may send through each node",
  },
  bytesPerSecond: {
    label: "Bytes a second",
    unit: "size",
    zeroWord: "unlimited",
    help: "how much it may send through each node",
  },
} as const;

const EXPIRY = { label: "Expires in", unit: "duration", zeroWord: "never" } as const;

function options(labels: Partial<Record<number, string>>): VNode[] {
  return Object.entries(labels).map(([value, label]) => (
    <option key={value} value={value}>
      {label}
    </option>
  ));
}

function RuleFields(): VNode {
  const [isCluster, setCluster] = useState(false);
  return (
    <>
      <Field label="Right">
        <select name="right">{options(RIGHTS)}</select>
      </Field>
      <div class="pair">
        <Field label="Topic" help="a name, a prefix such as orders.*, or * for all">
          <input name="topic" required disabled={isCluster} />
        </Field>
        <Field label="Group" help="narrows it to these groups">
          <input name="group" placeholder="Any" disabled={isCluster} />
        </Field>
      </div>
      <label class="choice">
        <input type="checkbox" name="cluster" onChange={(event) => setCluster(event.currentTarget.checked)} /> On the
        whole cluster, with its brokers and principals
      </label>
    </>
  );
}

function Rules({ principal: { name, rules } }: { principal: Principal }): VNode {
  const grant = async (form: FormData): Promise<string> => {
    const place = {
      topic: field(form, "topic").trim(),
      group: field(form, "group").trim(),
      cluster: form.has("cluster"),
    };
    await call(Access.method.updatePrincipal, { name, grant: [{ right: Number(field(form, "right")), ...place }] });
    return `Added the rule to ${name}.`;
  };
  const revoke = (rule: Rule): VNode => {
    const run = async (): Promise<string> => {
      await call(Access.method.updatePrincipal, { name, revoke: [rule] });
      return `Removed the rule from ${name}.`;
    };
    return (
      <ActionButton
        allowed={may("admin")}
        label="Remove"
        look="danger"
        title={`Remove this rule from ${name}?`}
        run={run}
      >
        <p>It loses {describeRule(rule)}. The streams that relied on it end.</p>
      </ActionButton>
    );
  };
  const add = (
    <ActionButton allowed={may("admin")} label="Add rule" title={`Add a rule to ${name}`} run={grant}>
      <RuleFields />
    </ActionButton>
  );
  return (
    <Card title="Rules" actions={add}>
      <Table
        rows={rules}
        keyOf={describeRule}
        columns={[
          { title: "Rule", look: "wrap", cell: describeRule },
          { title: "Actions", look: "buttons", cell: revoke },
        ]}
        empty={<Empty title="No rules">It may do nothing yet.</Empty>}
      />
    </Card>
  );
}

function CredentialFields(): VNode {
  const [kind, setKind] = useState(CredentialKind.TOKEN);
  return (
    <>
      <div class="pair">
        <Field label="Kind" help={kind === CredentialKind.ACCESS_KEY ? "for RocketMQ's clients" : undefined}>
          <select name="kind" onChange={(event) => setKind(Number(event.currentTarget.value))}>
            {options(KINDS)}
          </select>
        </Field>
        <Field label={EXPIRY.label} help="such as 12h or 90d">
          <input name="expiry" placeholder="never" autocomplete="off" />
        </Field>
      </div>
      {kind === CredentialKind.CERTIFICATE && (
        <Field label="Name in the certificate" help="its common name, or an alternative name">
          <input name="certificateName" required />
        </Field>
      )}
      <Field label="Note" help="what it is for">
        <input name="note" autocomplete="off" />
      </Field>
    </>
  );
}

function Secret({ credential: { id, kind, expiresAtMs }, secret }: { credential: Credential; secret: string }): VNode {
  return (
    <>
      <p>
        Copy the secret now: it is not shown again. It{" "}
        {expiresAtMs ? `expires at ${timestamp(expiresAtMs)}` : "never expires"}.
        {kind === CredentialKind.ACCESS_KEY && (
          <>
            {" "}
            The access key's id is <code>{id}</code>.
          </>
        )}
      </p>
      <code class="secret">{secret}</code>
      <CopyButton label="Copy" text={() => secret} />
    </>
  );
}

function Revoke({ id, principal }: Credential): VNode {
  const run = async (): Promise<string> => {
    await call(Access.method.revokeCredential, { id });
    return `Revoked ${id}.`;
  };
  return (
    <ActionButton allowed={may("admin")} label="Revoke" look="danger" title={`Revoke ${id}?`} run={run}>
      <p>It no longer stands for {principal}, and the streams that were opened with it end. This cannot be undone.</p>
      {id === idOfToken(session.token) && <p class="problem">You are signed in with this token.</p>}
    </ActionButton>
  );
}

function Expiry({ expiresAtMs }: Credential): VNode {
  if (!expiresAtMs) return <>Never</>;
  return (
    <span title={timestamp(expiresAtMs)}>
      {expiresAtMs <= Date.now() ? <Badge tone="bad">Expired</Badge> : wait(expiresAtMs)}
    </span>
  );
}

function Credentials({ principal: { name, credentials } }: { principal: Principal }): VNode {
  const create = async (form: FormData): Promise<string | VNode> => {
    const { credential, secret } = await call(Access.method.createCredential, {
      principal: name,
      kind: Number(field(form, "kind")),
      note: field(form, "note").trim(),
      certificateName: field(form, "certificateName").trim(),
      expiresInMs: BigInt(parseQuantity(EXPIRY, field(form, "expiry").trim() || EXPIRY.zeroWord)),
    });
    return secret ? <Secret credential={credential!} secret={secret} /> : `That certificate now stands for ${name}.`;
  };
  const add = (
    <ActionButton
      allowed={may("admin")}
      label="Create credential"
      verb="Create"
      title={`A credential for ${name}`}
      run={create}
    >
      <CredentialFields />
    </ActionButton>
  );
  return (
    <Card title="Credentials" actions={add}>
      <Table
        rows={credentials}
        keyOf={({ id }) => id}
        columns={[
          { title: "Id", cell: ({ id }) => <span class="mono">{id}</span> },
          {
            title: "Kind",
            cell: ({ kind, certificateName }) => (
              <>
                {KINDS[kind]} <UserText text={certificateName} />
              </>
            ),
          },
          { title: "Expires", cell: Expiry },
          { title: "Note", look: "wrap", cell: ({ note }) => <UserText text={note} /> },
          { title: "Created", cell: ({ createdAtMs }) => timestamp(createdAtMs, "seconds") },
          { title: "Actions", look: "buttons", cell: Revoke },
        ]}
        empty={<Empty title="No credentials">It needs a token, an access key or a certificate to sign in.</Empty>}
      />
    </Card>
  );
}

export function PrincipalPage({ name, isCaller }: { name: string; isCaller: boolean }): VNode {
  const loaded = useQuery(async () => (await call(Access.method.describePrincipal, { name })).principal!, [name]);
  const remove = async (): Promise<string> => {
    await call(Access.method.deletePrincipal, { name });
    go(link(["access"]));
    return `Deleted the principal ${name}.`;
  };
  const action = (
    <ActionButton
      allowed={may("admin")}
      label="Delete principal"
      look="danger"
      title={`Delete ${name}?`}
      typed={name}
      run={remove}
    >
      <p>Its rules are removed for good, its credentials are revoked, and its streams end.</p>
    </ActionButton>
  );
  return (
    <PageFrame
      title={name}
      above={<a href={link(["access"])}>Access</a>}
      note={isCaller && "You are signed in as this principal."}
      actions={loaded.value && action}
    >
      <When loaded={loaded}>
        {(principal) => (
          <>
            <Rules principal={principal} />
            <Credentials principal={principal} />
            <QuantitiesCard
              title="Quota"
              fields={QUOTA}
              values={principal.quota ?? {}}
              save={(quota) => call(Access.method.updatePrincipal, { name, ...quota })}
            />
          </>
        )}
      </When>
    </PageFrame>
  );
}
