import type { VNode } from "preact";
import { count, rate, size, sum } from "../data/format.js";
import { problemsOf, healthSummaryOf } from "../data/health.js";
import { link } from "../data/route.js";
import { DESCRIBED_MAX, type ClusterSummary } from "../data/cluster-summary.js";
import { Chart } from "../parts/chart.js";
import { GroupTable } from "../parts/group-table.js";
import { Card, Empty, Facts, Findings, PageFrame } from "../parts/layout.js";
import { SendForm } from "../parts/send-form.js";

export function OverviewPage({ summary, stale }: { summary: ClusterSummary; stale: boolean }): VNode {
  const { topics, groups, history, partial } = summary;
  const problems = problemsOf(summary);
  const verdict = stale
    ? { tone: "plain", text: "Health is unknown until the server answers." }
    : healthSummaryOf(summary, problems);
  const { sent, finished, backlog } = history.at(-1)!;
  const stats = {
    Sent: rate(sent ?? undefined),
    Finished: rate(finished ?? undefined),
    Backlog: backlog === null ? "–" : count(backlog),
    "Dead letters": count(
      sum(
        groups.flatMap(({ status }) => status?.queues ?? []),
        (queue) => queue.dead,
      ),
    ),
    Stored: size(
      sum(
        topics.flatMap(({ status }) => status?.queues ?? []),
        (queue) => queue.bytes,
      ),
    ),
  };
  return (
    <PageFrame
      title="Overview"
      note={partial && `The figures cover the first ${DESCRIBED_MAX} topics and groups by name.`}
      actions={topics.length === 0 && <SendForm />}
    >
      <section class="card" aria-label="Health">
        <p class={`verdict ${verdict.tone}`} role="status">
          <span class={`dot ${verdict.tone}`} />
          {verdict.text}
        </p>
        {problems.length > 0 && <Findings of={problems} />}
      </section>
      {topics.length === 0 ? (
        <Card>
          <Empty title="Nothing has been sent yet" command="gantry send orders hello">
            Send a first message from this page, or from a terminal.
          </Empty>
        </Card>
      ) : (
        <>
          <Facts look="stats" of={stats} />
          <div class="pair">
            <Card title="Messages a second">
              <Chart
                history={history}
                lines={[
                  { label: "Sent", of: "sent" },
                  { label: "Finished by all groups", of: "finished" },
                ]}
              />
            </Card>
            <Card title="Backlog">
              <Chart history={history} lines={[{ label: "Waiting in all groups", of: "backlog" }]} />
            </Card>
          </div>
          <Card title="Groups furthest behind" actions={<a href={link(["groups"])}>All groups</a>}>
            <GroupTable groups={groups} topic={topics[0]!.settings.name} limit={5} />
          </Card>
        </>
      )}
    </PageFrame>
  );
}
