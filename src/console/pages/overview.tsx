import type { VNode } from "preact";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { call } from "../data/api.js";
import { commandLine } from "../data/commands.js";
import { type Health, toneOf } from "../data/diagnosis.js";
import { atLeast, count, rate, size, zone } from "../data/format.js";
import { link, type UrlQuery } from "../data/route.js";
import { usePages } from "../data/use-pages.js";
import { Chart } from "../parts/chart.js";
import { Findings } from "../parts/findings.js";
import { GroupTable } from "../parts/group-table.js";
import { noneVisible } from "../parts/by-right.js";
import { Card, Empty, Facts, PageFrame, When } from "../parts/layout.js";
import { Pager } from "../parts/pager.js";
import { SendForm } from "../parts/send-form.js";

function AllFindings(): VNode {
  const pages = usePages(
    (page) => call(Admin.method.diagnose, page),
    (page) => page.findings.length,
    [],
  );
  return (
    <When loaded={pages.loaded}>
      {(responses) => (
        <>
          <Findings of={responses.flatMap((page) => page.findings)} />
          <Pager pages={pages} />
        </>
      )}
    </When>
  );
}

export function OverviewPage({ health, stale, query }: { health: Health; stale: boolean; query: UrlQuery }): VNode {
  const { diagnosis, history } = health;
  const { findings, findingCount } = diagnosis;
  const { topics, complete, sentPerSecond, finishedPerSecond, backlog, dead, bytes } = diagnosis.totals!;
  const verdict = stale
    ? { tone: "plain", text: "Health is unknown until the server answers." }
    : { tone: toneOf(diagnosis.severity), text: diagnosis.summary };
  const known = (value: bigint, format?: typeof count): string =>
    atLeast(stale ? 0 : value, complete && !stale, format);
  const stats = {
    Sent: rate(stale ? undefined : sentPerSecond),
    Finished: rate(stale ? undefined : finishedPerSecond),
    Backlog: known(backlog),
    "Dead letters": known(dead),
    Stored: known(bytes, size),
  };
  return (
    <PageFrame title="Overview" actions={topics === 0 && <SendForm />}>
      <section class="card" aria-label="Health">
        <p class={`verdict ${verdict.tone}`} role="status">
          <span class={`dot ${verdict.tone}`} />
          {verdict.text}
        </p>
        {findingCount > 0 && (query.show === "all" ? <AllFindings /> : <Findings of={findings} />)}
        {findingCount > findings.length && query.show !== "all" && (
          <footer>
            <a href={link([], { show: "all" })}>Show all {count(findingCount)}</a>
          </footer>
        )}
      </section>
      {topics === 0 ? (
        <Card>
          {noneVisible(
            "topics",
            <Empty title="Nothing has been sent yet" command={commandLine("send", "orders", "hello")}>
              Send a first message from this page, or from a terminal.
            </Empty>,
          )}
        </Card>
      ) : (
        <>
          <Facts look="stats" of={stats} />
          <div class="pair">
            <Card title="Messages a second" actions={<small class="muted">{zone()}</small>}>
              <Chart
                history={history}
                lines={[
                  { label: "Sent", of: "sent" },
                  { label: "Finished by all groups", of: "finished" },
                ]}
              />
            </Card>
            <Card title="Backlog" actions={<small class="muted">{zone()}</small>}>
              <Chart history={history} lines={[{ label: "Waiting in all groups", of: "backlog" }]} />
            </Card>
          </div>
          <Card title="Groups furthest behind" actions={<a href={link(["groups"])}>All groups</a>}>
            <GroupTable limit={5} />
          </Card>
        </>
      )}
    </PageFrame>
  );
}
