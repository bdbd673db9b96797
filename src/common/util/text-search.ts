/** Whether any of some texts contains `search`, in any letter case. An empty search matches everything. */
export function textMatcher(search: string): (...texts: string[]) => boolean {
  const wanted = search.toLowerCase();
  return (...texts: string[]): boolean => wanted === "" || texts.some((text) => text.toLowerCase().includes(wanted));
}
