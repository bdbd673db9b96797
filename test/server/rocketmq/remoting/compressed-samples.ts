/** Made by the `lz4` and `zstd` programs, except the LZ4 frame that is too large to write out. */

export const PLAIN_TEXT = Array.from({ length: 300 }, (_, index) => `order ${index % 17} is paid;`).join("");

/** One literal, and a match that repeats it over four million times. */
function lz4Bomb(): Buffer {
  const block = Buffer.concat([
    Buffer.from("1f000100", "hex"),
    Buffer.alloc(16_000, 255),
    Buffer.from("001000", "hex"),
  ]);
  const size = Buffer.alloc(4);
  size.writeUInt32LE(block.length);
  return Buffer.concat([Buffer.from("04224d18607073", "hex"), size, block, Buffer.alloc(4)]);
}

export const COMPRESSED = {
  lz4: Buffer.from(
    "BCJNGHxAOBMAAAAAAAAggwAAAPIBb3JkZXIgMCBpcyBwYWlkOxAAGzEQABsyEAAbMxAAGzQQABs1EAAbNhAAGzcQABs4EAAbORAAHTGhAAyiABwxowAcMaQAHDGlABwxpgAcMacADXYAC5cADHQADHMADHIADHEADHAADxcB//////////////////////+kUHBhaWQ7kCfnkAAAAAAeBY5y",
    "base64",
  ),
  lz4Bomb: lz4Bomb(),
  /** It announces a window of 2 GiB. */
  zstd: Buffer.from(
    "KLUv/QSobQIA+G9yZGVyIDAgaXMgcGFpZDsxMjM0NTY3ODkxMTExMTESAB6isR1UBl/KEIYyRE6GnMkQLhliJDMz0AnoDnQMdAK6Ax0DnYDuQGdmmGCBmq/M",
    "base64",
  ),
  /** 4,000,001 zeros. */
  zstdBomb: Buffer.from(
    "KLUv/QRYVAAAEAAAAQD7/znAAgIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAAgAQAAIAEAACABAAC0gIANfLmKw=",
    "base64",
  ),
};
