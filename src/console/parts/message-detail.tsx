import type { ComponentChildren, VNode } from "preact";
import { type FoundMessage, MessageState } from "../../../gen/gantry/v1/admin_pb.js";
import { DeliveryState, type Standing } from "../../../gen/gantry/v1/group_pb.js";
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { formatDuration } from "../../common/model/quantities.js";
import { timestamp, wait } from "../data/format.js";
import type { Tone } from "../data/diagnosis.js";
import { groupLink, link, messageLink } from "../data/route.js";
import { BodyView } from "./body-view.js";
import { Badge, Facts, When } from "./layout.js";
import { ReplyButton } from "./reply.js";
import { RetryOrSkip } from "./retry-buttons.js";
import { UserText } from "./text.js";
import { counted } from "../../common/util/count-text.js";
import { useEffect, useRef } from "preact/hooks";
import { useQuery } from "../data/use-query.js";
import { CopyLink } from "./copy-button.js";

const STATES: Partial<Record<DeliveryState, [Tone, string]>> = {
  [DeliveryState.WAITING]: ["plain", "Waiting"],
  [DeliveryState.IN_FLIGHT]: ["info", "In flight"],
  [DeliveryState.RETRYING]: ["warn", "Retrying"],
  [DeliveryState.DEFERRED]: ["info", "Deferred, back"],
  [DeliveryState.ACKNOWLEDGED]: ["good", "Acknowledged"],
  [DeliveryState.DEAD]: ["bad", "Dead letter"],
  [DeliveryState.FILTERED]: ["plain", "Filtered out"],
  [DeliveryState.SKIPPED]: ["bad", "Skipped"],
  [DeliveryState.PURGED]: ["bad", "Purged dead letter"],
  [DeliveryState.PASSED_BY_SEEK]: ["warn", "Passed by a seek"],
  [DeliveryState.BEFORE_START]: ["plain", "Before the group began"],
  [DeliveryState.MISSED]: ["bad", "Missed"],
  [DeliveryState.EXPIRED]: ["warn", "Expired"],
  [DeliveryState.UNKNOWN]: ["plain", "Settled, unknown how"],
};

function StandingItem({
  topic,
  message: { queue, offset },
  standing,
}: {
  topic: string;
  message: ReceivedMessage;
  standing: Standing;
}): VNode {
  const { group, member, state, attempts, error, retryAtMs } = standing;
  const [tone, label] = STATES[state] ?? ["plain", "Unknown"];
  const waits = state === DeliveryState.RETRYING || state === DeliveryState.DEFERRED;
  return (
    <li>
      <span>
        <a href={groupLink(topic, group, state === DeliveryState.DEAD ? "dead-letters" : undefined)}>{group}</a>{" "}
        <UserText text={member} />
      </span>
      <Badge tone={tone}>
        {label} {waits && wait(retryAtMs)}
      </Badge>
      {attempts > 0 && (
        <p class="muted">
          {counted(attempts, "failed attempt")}: <UserText text={error} />
        </p>
      )}
      {waits && (
        <div class="toolbar">
          <RetryOrSkip topic={topic} group={group} place={{ queue, offset, member }} />
        </div>
      )}
    </li>
  );
}

export function Standings({ topic, found }: { topic: string; found: FoundMessage }): VNode {
  const { state, standings, dueAtMs } = found;
  if (state === MessageState.DELAYED) {
    return (
      <p>
        It is a <a href={link(["timers"], { topic })}>pending timer</a>, due {wait(dueAtMs)}. No group sees it before
        then.
      </p>
    );
  }
  if (state === MessageState.UNDECIDED) {
    return (
      <p>
        It is an <a href={link(["transactions"])}>open transaction</a>. No group sees it until it is committed.
      </p>
    );
  }
  if (standings.length === 0) return <p class="muted">The topic has no groups yet.</p>;
  return (
    <ul class="standings">
      {standings.map((standing) => (
        <StandingItem
          key={`${standing.group}/${standing.member}`}
          topic={topic}
          message={found.message!}
          standing={standing}
        />
      ))}
      {found.standingsCut && <li class="muted">There are more groups and members than can be shown.</li>}
    </ul>
  );
}

interface DetailProps {
  topic: string;
  /** Its body may be cut. */
  message: ReceivedMessage;
  /** Called once, since a body may be large and never changes. Undefined if the message is gone. */
  loadBody: () => Promise<Uint8Array | undefined>;
  /** False while it has no offset. */
  enqueued: boolean;
  closeHref?: string;
  children?: ComponentChildren;
}

export function MessageDetail({ topic, message, loadBody, enqueued, closeHref, children }: DetailProps): VNode {
  const { id, queue, offset, storedAtMs, tag, orderKey, lookupKeys, idempotencyKey, priority, ttlMs } = message;
  const fetched = useRef<{ id: string; body: Uint8Array | undefined } | undefined>(undefined);
  const loaded = useQuery(
    async () => (fetched.current?.id === id ? fetched.current : (fetched.current = { id, body: await loadBody() })),
    [id],
  );
  const aside = useRef<HTMLElement>(null);
  useEffect(() => {
    // In a narrow window the message is above the list, not beside it.
    if (getComputedStyle(aside.current!.closest(".side")!).position !== "static" || !closeHref) return;
    aside.current!.scrollIntoView();
    aside.current!.focus({ preventScroll: true });
  }, [id]);
  const key = (text: string): VNode => (
    <a class="item" href={messageLink(topic, text)}>
      <UserText text={text} />
    </a>
  );
  const properties = Object.entries(message.properties).map(([name, value]) => (
    <span class="item mono">
      <UserText text={name} />=<UserText text={value} />
    </span>
  ));
  return (
    <aside ref={aside} tabIndex={-1} class="card detail" aria-label="Message">
      <header>
        <h2 class="mono">{id}</h2>
        <div class="actions">
          {enqueued && message.replyByMs > 0n && <ReplyButton topic={topic} id={id} />}
          <CopyLink />
          {closeHref && (
            <a class="button" href={closeHref}>
              Close
            </a>
          )}
        </div>
      </header>
      <div class="padded">
        {children}
        <Facts
          of={{
            Stored: timestamp(storedAtMs),
            Place: enqueued ? `Queue ${queue}, offset ${offset}` : `Queue ${queue}`,
            Priority: priority > 0 && priority,
            Expires:
              ttlMs > 0n &&
              (enqueued ? timestamp(storedAtMs + ttlMs) : `${formatDuration(Number(ttlMs))} after it is enqueued`),
            Tag: tag && <UserText text={tag} />,
            "Order key": orderKey && key(orderKey),
            "Lookup keys": lookupKeys.length > 0 && lookupKeys.map(key),
            "Idempotency key": idempotencyKey && <UserText text={idempotencyKey} />,
            "Reply by": message.replyByMs > 0n && timestamp(message.replyByMs),
            Properties: properties.length > 0 && properties,
          }}
        />
        <When loaded={loaded}>
          {({ body }) => (body ? <BodyView key={id} id={id} body={body} /> : <p class="muted">The message is gone.</p>)}
        </When>
      </div>
    </aside>
  );
}
