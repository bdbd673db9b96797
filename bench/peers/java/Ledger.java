import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.HexFormat;
import java.util.List;
import java.util.Random;
import java.util.concurrent.atomic.AtomicInteger;

/** Makes numbered bodies, random or JSON, and checks each one that comes back. */
final class Ledger {
  private static final int POOL_BYTES = 1024 * 1024;
  private static final int NUMBER_BYTES = 4;
  /** Where a JSON body has its number, in hex digits. */
  private static final int DIGITS_START = 7, DIGITS = 8;

  final AtomicInteger sent = new AtomicInteger();
  volatile int received;
  /** When this step's first message came, and when the last of the backlog that it began with did. */
  volatile long firstNs, backlogDoneNs;
  volatile int backlogLeft;
  int redelivered;
  final List<Long> latenciesUs = new ArrayList<>();

  private final Settings settings;
  private final byte[][] templates;
  private final BitSet seen = new BitSet();
  private final int[] latestOfKey;
  private int backlogEnd;
  private int firstPaced = Integer.MAX_VALUE;
  private long pacedFromNs;

  Ledger(Settings settings) throws IOException {
    this.settings = settings;
    latestOfKey = new int[settings.keys()];
    if (settings.bodies() != null) {
      templates = Files.readAllLines(Path.of(settings.bodies())).stream().map(String::getBytes).toArray(byte[][]::new);
    } else {
      templates = new byte[POOL_BYTES / settings.bodyBytes()][settings.bodyBytes()];
      Arrays.stream(templates).forEach(new Random()::nextBytes);
    }
  }

  /** A random body is written into `buffer`. */
  byte[] bodyOf(int number, byte[] buffer) {
    byte[] template = templates[number % templates.length];
    if (settings.bodies() != null) {
      byte[] body = template.clone();
      System.arraycopy(HexFormat.of().toHexDigits(number).getBytes(), 0, body, DIGITS_START, DIGITS);
      return body;
    }
    System.arraycopy(template, 0, buffer, 0, buffer.length);
    ByteBuffer.wrap(buffer).order(ByteOrder.LITTLE_ENDIAN).putInt(number);
    return buffer;
  }

  synchronized void beginStep() {
    backlogEnd = sent.get();
    backlogLeft = backlogEnd - received;
    firstNs = 0;
    redelivered = 0;
    firstPaced = Integer.MAX_VALUE;
    latenciesUs.clear();
  }

  synchronized void paceFrom(long startNs) {
    firstPaced = sent.get();
    pacedFromNs = startNs;
  }

  /** Sends are due on whole milliseconds, which is the finest timer that every client's language has. */
  long dueNs(int number) {
    return pacedFromNs + (number - firstPaced) * 1000L / settings.rate() * 1_000_000;
  }

  void receive(byte[] body) {
    boolean isJson = settings.bodies() != null;
    int number = isJson
        ? HexFormat.fromHexDigits(new String(body, DIGITS_START, DIGITS))
        : ByteBuffer.wrap(body).order(ByteOrder.LITTLE_ENDIAN).getInt();
    int rest = isJson ? DIGITS_START + DIGITS : NUMBER_BYTES;
    byte[] template = templates[Math.floorMod(number, templates.length)];
    if (number < 0 || number >= sent.get() || !Arrays.equals(body, rest, body.length, template, rest, template.length)) {
      Load.fail("A body came back that was never sent.");
    }
    count(number);
  }

  private synchronized void count(int number) {
    if (seen.get(number)) {
      redelivered++;
      return;
    }
    seen.set(number);
    if (firstNs == 0) firstNs = System.nanoTime();
    if (settings.keys() > 0) {
      if (number < latestOfKey[number % settings.keys()]) Load.fail("A key's messages came out of order.");
      latestOfKey[number % settings.keys()] = number;
    }
    if (number >= firstPaced) latenciesUs.add((System.nanoTime() - dueNs(number)) / 1000);
    if (number < backlogEnd) {
      if (backlogLeft == 1) backlogDoneNs = System.nanoTime();
      backlogLeft--;
    }
    received++;
  }
}
