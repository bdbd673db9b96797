import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Semaphore;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.function.Function;

/** The steps of ../driver.ts, for any Java client. */
final class Load {
  private static final int PROBES = 64;
  private static final long POLL_NS = 1_000_000;

  interface Client {
    void createTopic(Settings settings) throws Exception;

    /** The connection releases one permit of `window` for each send that is acknowledged. */
    Connection connect(Settings settings, Semaphore window) throws Exception;

    Subscription subscribe(Settings settings, Ledger ledger) throws Exception;
  }

  interface Connection {
    /** The body is valid only during the call. An unkeyed message has the key -1. */
    void send(byte[] body, int key, int number) throws Exception;

    /** Nothing more is coming for now. */
    default void flush() throws Exception {}

    void close() throws Exception;
  }

  interface Subscription {
    /** Returns once all that was received is acknowledged. */
    void settle() throws Exception;

    void close() throws Exception;
  }

  interface Work {
    void run() throws Exception;
  }

  private record Sender(Connection connection, Semaphore window) {}

  private final Client client;
  private final Settings settings;
  private final Ledger ledger;
  private final List<Sender> senders = new ArrayList<>();

  private Load(Client client, Settings settings) throws Exception {
    this.client = client;
    this.settings = settings;
    ledger = new Ledger(settings);
    client.createTopic(settings);
    for (int index = 0; index < settings.connections(); index++) {
      Semaphore window = new Semaphore(settings.window());
      senders.add(new Sender(client.connect(settings, window), window));
    }
  }

  static void serve(Client client) throws Exception {
    Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
    Load load = null;
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split(" ");
      String reply = "{}";
      switch (words[0]) {
        case "create" -> client.createTopic(Settings.parse(words));
        case "open" -> load = new Load(client, Settings.parse(words));
        case "close" -> load.eachSender(sender -> () -> sender.connection().close());
        default -> reply = load.step(words[0], Long.parseLong(words[1]), Integer.parseInt(words[2]));
      }
      System.out.println(reply);
    }
    Runtime.getRuntime().halt(0);
  }

  static void fail(Object problem) {
    while (problem instanceof Throwable error && error.getCause() != null) problem = error.getCause();
    System.err.println(problem.toString().replace('\n', ' '));
    Runtime.getRuntime().halt(1);
  }

  static Runnable orFail(Work work) {
    return () -> {
      try {
        work.run();
      } catch (Exception error) {
        fail(error);
      }
    };
  }

  static Thread start(Work work) {
    Thread thread = new Thread(orFail(work));
    thread.start();
    return thread;
  }

  private String step(String name, long ms, int messagesMax) throws Exception {
    ledger.beginStep();
    int backlog = ledger.backlogLeft;
    Subscription subscription = name.equals("send") ? null : client.subscribe(settings, ledger);
    if (name.equals("both")) {
      int end = ledger.sent.get() + PROBES;
      send(() -> ledger.sent.get() < end, false);
      awaitAll();
    }

    int first = ledger.sent.get();
    long startNs = System.nanoTime();
    boolean paced = settings.rate() > 0 && subscription != null;
    if (paced) ledger.paceFrom(startNs);
    if (name.equals("catch-up")) send(() -> ledger.backlogLeft > 0, paced);
    else if (paced) send(() -> ledger.sent.get() - first < settings.rate() * ms / 1000, true);
    else if (!name.equals("consume")) {
      BooleanSupplier inTime = () -> ledger.sent.get() == first || System.nanoTime() - startNs < ms * 1_000_000;
      send(() -> ledger.sent.get() - first < messagesMax && inTime.getAsBoolean(), false);
    }
    if (subscription != null) {
      awaitAll();
      subscription.settle();
    }
    long endNs = name.equals("catch-up") ? ledger.backlogDoneNs : System.nanoTime();
    if (subscription != null) subscription.close();

    boolean drains = name.equals("consume") || name.equals("catch-up");
    return "{\"messages\":%d,\"seconds\":%s,\"redelivered\":%d,\"latenciesUs\":%s}".formatted(
        drains ? backlog : ledger.sent.get() - first,
        (endNs - (drains ? ledger.firstNs : startNs)) / 1e9,
        ledger.redelivered,
        ledger.latenciesUs);
  }

  private void awaitAll() {
    while (ledger.received < ledger.sent.get()) LockSupport.parkNanos(POLL_NS);
  }

  /** Returns once every send is acknowledged. */
  private void send(BooleanSupplier more, boolean paced) throws Exception {
    eachSender(sender -> () -> {
      Connection connection = sender.connection();
      byte[] buffer = new byte[settings.bodyBytes()];
      while (more.getAsBoolean()) {
        if (!sender.window().tryAcquire()) {
          connection.flush();
          sender.window().acquire();
        }
        int number = ledger.sent.getAndIncrement();
        for (long waitNs; paced && (waitNs = ledger.dueNs(number) - System.nanoTime()) > 0; LockSupport.parkNanos(waitNs)) {
          connection.flush();
        }
        connection.send(ledger.bodyOf(number, buffer), settings.keys() > 0 ? number % settings.keys() : -1, number);
      }
      connection.flush();
      sender.window().acquire(settings.window());
      sender.window().release(settings.window());
    });
  }

  private void eachSender(Function<Sender, Work> workOf) throws InterruptedException {
    for (Thread thread : senders.stream().map(workOf).map(Load::start).toList()) thread.join();
  }
}
