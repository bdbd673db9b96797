/** The commands that the command and the console suggest. Each must reach the server that the user is looking at. */

/** One word of a command that the user may paste into a shell. */
export function shellWord(word: string): string {
  return /^[\w./:,@=+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** A server's advice ends with the command to run, after a colon. Only those that call a server take its address. */
const CLOSING_COMMAND = /: gantry (cluster|topic|group|dead-letter|transaction|principal|find|send)( [\w./:,@=+-]+)*$/;

/** Adds `route`, the flags that name the server, to the command with which `advice` ends. */
export function aimAdvice(advice: string, route: readonly string[]): string {
  return CLOSING_COMMAND.test(advice) && !advice.includes(" --server ")
    ? [advice, ...route.map(shellWord)].join(" ")
    : advice;
}

/** A finding about a group, for a list in which the group has to be named. */
export function withGroupName({ text, topic, group }: { text: string; topic?: string; group?: string }): string {
  return group ? `Group ${group} of ${topic}: ${text.charAt(0).toLowerCase()}${text.slice(1)}` : text;
}
