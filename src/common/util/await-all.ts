/** Like `Promise.all`, but it waits for all of them, so that nothing is still running when one has failed. */
export async function awaitAll<Result>(work: readonly Promise<Result>[]): Promise<Result[]> {
  await Promise.allSettled(work);
  return Promise.all(work);
}
