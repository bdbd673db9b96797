/** The prefix lets secret scanners know a token. The id in it is no secret: it names the token in lists and logs. */
const TOKEN = /^gantry_([0-9a-f]{16})_[0-9a-f]{48}$/;

export function idOfToken(token: string): string | undefined {
  return TOKEN.exec(token)?.[1];
}
