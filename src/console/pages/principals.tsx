import type { VNode } from "preact";
import { Access, type Principal } from "../../../gen/gantry/v1/access_pb.js";
import { describeRule } from "../../common/model/access/rights.js";
import { textMatcher } from "../../common/util/text-search.js";
import { call } from "../data/api.js";
import { may } from "../data/rights.js";
import { go, link, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { ActionButton, field } from "../parts/action.js";
import { Card, Empty, Facts, NoMatch, PageFrame, When } from "../parts/layout.js";
import { emptyPage, Pager } from "../parts/pager.js";
import { SearchBox } from "../parts/search-box.js";
import { Field } from "../parts/setting-form.js";
import { Table } from "../parts/table.js";

const RULES_LISTED_MAX = 5;

function rulesText({ rules }: Principal, max: number = Infinity): string {
  const more = rules.length > max ? `; and ${rules.length - max} more` : "";
  return rules.slice(0, max).map(describeRule).join("; ") + more || "None";
}

function CreatePrincipal(): VNode {
  const create = async (form: FormData): Promise<string> => {
    const name = field(form, "name").trim();
    const { created } = await call(Access.method.createPrincipal, { name });
    go(link(["access", name]));
    return created ? `Created the principal ${name}.` : `The principal ${name} was there already.`;
  };
  return (
    <ActionButton
      allowed={may("admin")}
      label="Create principal"
      verb="Create"
      look="primary"
      title="Create a principal"
      run={create}
    >
      <Field label="Name" help="It starts with no rules and no token.">
        <input name="name" required placeholder="checkout" autocomplete="off" />
      </Field>
    </ActionButton>
  );
}

function Principals({ search = "" }: { search?: string }): VNode {
  const pages = usePages(
    async (page) => {
      const { principals, nextPageToken } = await call(Access.method.listPrincipals, page);
      const matches = textMatcher(search);
      return {
        nextPageToken,
        principals: principals.filter((one) =>
          matches(one.name, rulesText(one), ...one.credentials.map(({ id }) => id)),
        ),
      };
    },
    (page) => page.principals.length,
    [search],
  );
  const none = <Empty title="No principals yet">Create one for each service and each person.</Empty>;
  // An admin is refused only by a server that has authentication off.
  if (pages.loaded.error?.code === "PERMISSION_DENIED")
    return (
      <Card>
        <Empty title={pages.loaded.error.reason}>{pages.loaded.error.hint}</Empty>
      </Card>
    );
  const actions = (
    <>
      <SearchBox instant label="Name, rule or id" text={search} />
      <CreatePrincipal />
    </>
  );
  return (
    <Card title="Principals" actions={actions}>
      <When loaded={pages.loaded}>
        {(responses) => (
          <Table
            rows={responses.flatMap((page) => page.principals)}
            keyOf={({ name }) => name}
            columns={[
              {
                title: "Principal",
                cell: ({ name }) => (
                  <a class="name" href={link(["access", name])}>
                    {name}
                  </a>
                ),
              },
              { title: "Rules", look: "wrap", cell: (principal) => rulesText(principal, RULES_LISTED_MAX) },
              { title: "Credentials", count: ({ credentials }) => credentials.length },
            ]}
            empty={emptyPage(pages, search ? <NoMatch /> : none)}
          />
        )}
      </When>
      <Pager pages={pages} />
    </Card>
  );
}

export function PrincipalsPage({ caller, query }: { caller: Principal; query: UrlQuery }): VNode {
  return (
    <PageFrame title="Access" note="Who may do what">
      <Card title="You">
        <div class="padded">
          <Facts of={{ Principal: caller.name, Rules: rulesText(caller) }} />
        </div>
      </Card>
      {may("admin") && <Principals search={query.q} />}
    </PageFrame>
  );
}
