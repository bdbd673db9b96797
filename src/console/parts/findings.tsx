import type { VNode } from "preact";
import type { Finding } from "../../../gen/gantry/v1/diagnosis_pb.js";
import { withGroupName } from "../../common/model/reports/commands.js";
import { aimed, commandLine } from "../data/commands.js";
import { linkOf, toneOf } from "../data/diagnosis.js";
import { UserText } from "./text.js";

/** On a page that is about one group, `ofOneGroup` leaves its name out, and adds the commands to run. */
export function Findings({ of, ofOneGroup }: { of: readonly Finding[]; ofOneGroup?: boolean }): VNode {
  const item = (finding: Finding, index: number): VNode => {
    const href = linkOf(finding);
    const text = <UserText text={ofOneGroup ? finding.text : aimed(withGroupName(finding))} />;
    const isLink = href !== location.hash && (!ofOneGroup || finding.kind === "dead-letters");
    return (
      <li key={index}>
        <span class={`dot ${toneOf(finding.severity)}`} />
        <div>
          {isLink ? <a href={href}>{text}</a> : <strong>{text}</strong>}{" "}
          <span class="muted">
            <UserText text={aimed(finding.advice)} />
          </span>
          {ofOneGroup && finding.next.length > 0 && (
            <details class="muted">
              <summary>From a terminal</summary>
              {finding.next.map((step) => (
                <p key={step.purpose}>
                  {step.purpose}: <code>{commandLine(...step.arguments)}</code>
                </p>
              ))}
            </details>
          )}
        </div>
      </li>
    );
  };
  return <ul class="findings">{of.map(item)}</ul>;
}
