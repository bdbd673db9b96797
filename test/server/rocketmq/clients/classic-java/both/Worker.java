import java.util.Map;
import java.util.Scanner;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;

/**
 * An application for a test to work against. The arguments are a name server's address and a topic. It sends each line
 * of its input, and prints what is confirmed and what it consumes. Its handler fails "poison", which has no retries.
 */
public final class Worker {
  public static void main(String[] arguments) throws Exception {
    Clients.start(arguments[0]);
    String topic = arguments[1];
    DefaultMQPushConsumer consumer = Clients.subscriber(topic);
    consumer.setMaxReconsumeTimes(0);
    Clients.listen(consumer, message -> {
      Report.print(Map.of("got", Inbox.text(message), "queue", message.getQueueId()));
      return !Inbox.text(message).equals("poison");
    });
    for (Scanner input = new Scanner(System.in); input.hasNextLine(); ) {
      String body = input.nextLine();
      Report.until(() -> Clients.send(topic, body) != null, () -> "the send of " + body);
      Report.print(Map.of("sent", body));
    }
    Runtime.getRuntime().halt(0);
  }
}
