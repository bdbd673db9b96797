import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/** What `open` says about a workload. */
record Settings(
    String topic, int queues, int bodyBytes, int keys, int inFlight, int connections, int rate, boolean transactions,
    int topics, String bodies, boolean acknowledgeEach, boolean forwards, boolean unary) {

  /** What goes with a JSON body, as in src/cli/commands/bench/realistic.ts. */
  static Map<String, String> headersOf(int number) {
    return Map.of(
        "tag", List.of("placed", "paid", "shipped", "refunded").get(number % 4),
        "lookup", "order-" + number,
        "region", List.of("eu-west", "us-east", "ap-south").get(number % 3),
        "schema", "order.v2");
  }

  static Map<String, String> fieldsOf(String[] words) {
    Map<String, String> fields = new HashMap<>();
    for (String word : words) {
      String[] pair = word.split("=");
      if (pair.length == 2) fields.put(pair[0], pair[1]);
    }
    return fields;
  }

  static Settings parse(String[] words) {
    Map<String, String> fields = fieldsOf(words);
    return new Settings(
        fields.get("topic"),
        Integer.parseInt(fields.get("queues")),
        Integer.parseInt(fields.get("bodyBytes")),
        Integer.parseInt(fields.get("keys")),
        Integer.parseInt(fields.get("inFlight")),
        Integer.parseInt(fields.get("connections")),
        Integer.parseInt(fields.get("rate")),
        Boolean.parseBoolean(fields.get("transactions")),
        Integer.parseInt(fields.getOrDefault("topics", "1")),
        fields.get("bodies"),
        Boolean.parseBoolean(fields.get("acknowledgeEach")),
        fields.containsKey("forward"),
        Boolean.parseBoolean(fields.get("unary")));
  }

  List<String> topicNames() {
    return IntStream.range(0, topics).mapToObj(index -> index == 0 ? topic : topic + "-" + index).toList();
  }

  /** How many sends one connection may have unanswered. */
  int window() {
    return Math.max(1, inFlight / connections);
  }
}
