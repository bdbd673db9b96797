import type { Consumer } from "../types.js";

/** For each consumer that has failed: whether the program has yet to deal with that. */
const failed: Set<() => boolean> = new Set();

function failProcess(): void {
  if ([...failed].some((isUnheard: () => boolean): boolean => isUnheard())) process.exitCode ||= 1;
}

/**
 * A process whose consumer has failed may have nothing left to do, and must not then end as if all were well. It gets
 * exit code 1, unless the program looks at the outcome or closes the consumer or its client. It is not crashed: one
 * deleted group would take a service's other consumers down, and the restart would create the group again.
 */
export function watchEnd<Made extends Consumer>(consumer: Made, client: { readonly closed: boolean }): Made {
  const heard = { ready: false, end: false };
  let neverJoined = false;
  const isUnheard = (): boolean => !heard.end && !(neverJoined && heard.ready) && !client.closed;
  consumer.ready.catch((): boolean => (neverJoined = true));
  consumer.closed.catch((): void => {
    for (const other of failed) if (!other()) failed.delete(other);
    failed.add(isUnheard);
    process.off("beforeExit", failProcess).on("beforeExit", failProcess);
  });
  const hear = (): void => {
    failed.delete(isUnheard);
    heard.end = true;
  };
  const { [Symbol.asyncIterator]: iterate } = consumer as Partial<AsyncIterable<unknown>>;
  return {
    ...consumer,
    ...(iterate && {
      [Symbol.asyncIterator]: (): unknown => {
        hear();
        return iterate();
      },
    }),
    get ready(): Promise<void> {
      heard.ready = true;
      return consumer.ready;
    },
    get closed(): Promise<void> {
      hear();
      return consumer.closed;
    },
    close: (...options: Parameters<Consumer["close"]>): Promise<void> => {
      hear();
      return consumer.close(...options);
    },
  };
}
