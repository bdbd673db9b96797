import java.util.Map;
import java.util.TreeMap;

/** What the clients of both versions can do. The argument is a name server's address. */
public final class Scenarios {
  static Map<String, Report.Scenario> all() {
    Map<String, Report.Scenario> all = new TreeMap<>();
    all.put("fields", Sending::fields);
    all.put("sendModes", Sending::sendModes);
    all.put("sentTwice", Sending::sentTwice);
    all.put("compressed", Sending::compressed);
    all.put("largestBody", Sending::largestBody);
    all.put("newTopic", Sending::newTopic);
    all.put("delayLevel", Sending::delayLevel);
    all.put("transactions", Sending::transactions);
    all.put("requestReply", Sending::requestReply);
    all.put("lookup", Sending::lookup);
    all.put("offsets", Sending::offsets);
    all.put("traced", Sending::traced);
    all.put("wrongSecret", Sending::wrongSecret);
    all.put("orderly", Consuming::orderly);
    all.put("orderlyGivesUp", Consuming::orderlyGivesUp);
    all.put("retries", Consuming::retries);
    all.put("deadLetter", Consuming::deadLetter);
    all.put("tagFilter", Consuming::tagFilter);
    all.put("sqlFilter", Consuming::sqlFilter);
    all.put("badFilter", Consuming::badFilter);
    all.put("startingPoints", Consuming::startingPoints);
    all.put("broadcast", Consuming::broadcast);
    all.put("rebalance", Consuming::rebalance);
    all.put("resume", Consuming::resume);
    all.put("litePull", Consuming::litePull);
    all.put("assignAndSeek", Consuming::assignAndSeek);
    all.put("namespaces", Consuming::namespaces);
    return all;
  }

  public static void main(String[] arguments) throws Exception {
    Clients.start(arguments[0]);
    Report.run(all(), arguments, "-again");
  }
}
