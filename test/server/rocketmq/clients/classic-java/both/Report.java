import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.function.Supplier;
import java.util.regex.Pattern;
import org.apache.rocketmq.remoting.protocol.RemotingSerializable;

/** Runs scenarios side by side, and prints a line of JSON for each: what it saw, or its error. */
public final class Report {
  private static final long PATIENCE_MS = 1000 * Long.parseLong(System.getenv().getOrDefault("PATIENCE_S", "120"));
  private static final Pattern SHORT_TIMEOUT = Pattern.compile("No route info|Remoting(Timeout|Connect)Exception");

  interface Scenario {
    /** `topic` is a name that nothing else uses. */
    Object run(String topic) throws Exception;
  }

  /** The clients' own waits are too long for a test, and their timeouts too short for a busy machine. */
  static void tuneClients() {
    System.setProperty("rocketmq.client.rebalance.waitInterval", "3000");
    System.setProperty("com.rocketmq.remoting.client.closeSocketIfTimeout", "false");
    System.setProperty("com.rocketmq.remoting.client.connect.timeout", "30000");
  }

  static void print(Map<String, ?> line) {
    System.out.println(RemotingSerializable.toJson(line, false));
  }

  static String topicOf(String scenario) {
    return scenario + "-" + ProcessHandle.current().pid();
  }

  /** The arguments after the first, if any, choose among the scenarios. Each further try adds `suffix` to the topic. */
  static void run(Map<String, Scenario> scenarios, String[] arguments, String suffix) throws Exception {
    List<String> chosen = List.of(arguments).subList(1, arguments.length);
    List<Thread> threads = new ArrayList<>();
    for (String name : chosen.isEmpty() ? scenarios.keySet() : chosen) {
      threads.add(new Thread(() -> print(outcomeOf(name, scenarios.get(name), suffix))));
    }
    threads.forEach(Thread::start);
    for (Thread thread : threads) thread.join();
    // Clients commit in the background, so they stay until the input ends.
    System.in.readAllBytes();
    Runtime.getRuntime().halt(0);
  }

  /** The clients have some timeouts of 3 s that cannot be raised. A scenario that meets one starts again. */
  private static Map<String, Object> outcomeOf(String name, Scenario scenario, String suffix) {
    int tries = 3;
    for (String topic = topicOf(name); ; topic += suffix) {
      try {
        return Map.of("scenario", name, "topic", topic, "saw", scenario.run(topic));
      } catch (Throwable error) {
        String text = describe(error);
        if (--tries > 0 && SHORT_TIMEOUT.matcher(text).find()) continue;
        return Map.of("scenario", name, "topic", topic, "error", text);
      }
    }
  }

  static String describe(Throwable error) {
    return error.getCause() == null ? error.toString() : error + " <- " + describe(error.getCause());
  }

  /** An exception counts as "not yet". */
  static void until(Callable<Boolean> condition, Supplier<Object> state) throws InterruptedException {
    Exception last = null;
    for (long endMs = System.currentTimeMillis() + PATIENCE_MS; System.currentTimeMillis() < endMs; Thread.sleep(200)) {
      try {
        if (condition.call()) return;
      } catch (Exception error) {
        last = error;
      }
    }
    throw new IllegalStateException("Gave up waiting, at " + state.get(), last);
  }
}
