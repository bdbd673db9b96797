import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.Random;
import java.util.concurrent.atomic.AtomicInteger;

/** Makes numbered, incompressible bodies, and checks each one that comes back. */
final class Ledger {
  private static final int POOL_BYTES = 1024 * 1024;
  private static final int NUMBER_BYTES = 4;

  final AtomicInteger sent = new AtomicInteger();
  volatile int received;
  /** When this step's first message came, and when the last of the backlog that it began with did. */
  volatile long firstNs, backlogDoneNs;
  volatile int backlogLeft;
  int redelivered;
  final List<Long> latenciesUs = new ArrayList<>();

  private final Settings settings;
  private final byte[] pool;
  private final int templates;
  private final BitSet seen = new BitSet();
  private final int[] latestOfKey;
  private int backlogEnd;
  private int firstPaced = Integer.MAX_VALUE;
  private long pacedFromNs;

  Ledger(Settings settings) {
    this.settings = settings;
    templates = POOL_BYTES / settings.bodyBytes();
    pool = new byte[templates * settings.bodyBytes()];
    new Random().nextBytes(pool);
    latestOfKey = new int[settings.keys()];
  }

  void fill(byte[] body, int number) {
    System.arraycopy(pool, (number % templates) * body.length, body, 0, body.length);
    ByteBuffer.wrap(body).order(ByteOrder.LITTLE_ENDIAN).putInt(number);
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
    int size = settings.bodyBytes();
    int number = body.length == size ? ByteBuffer.wrap(body).order(ByteOrder.LITTLE_ENDIAN).getInt() : -1;
    int start = (number % templates) * size;
    if (number < 0 || number >= sent.get() || !Arrays.equals(body, NUMBER_BYTES, size, pool, start + NUMBER_BYTES, start + size)) {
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
