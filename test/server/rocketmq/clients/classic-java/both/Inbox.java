import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** What a consumer was given. Delivery is at least once, so its lists leave out repeats. */
public final class Inbox {
  final List<MessageExt> messages = new CopyOnWriteArrayList<>();

  static String text(Message message) {
    return new String(message.getBody(), UTF_8);
  }

  List<String> bodies() {
    return messages.stream().map(Inbox::text).distinct().toList();
  }

  List<String> sorted() {
    return bodies().stream().sorted().toList();
  }

  List<MessageExt> all(String body) {
    return messages.stream().filter(message -> text(message).equals(body)).toList();
  }

  List<Integer> reconsumeTimes(String body) {
    return all(body).stream().map(MessageExt::getReconsumeTimes).distinct().toList();
  }

  MessageExt await(String body) throws InterruptedException {
    Report.until(() -> bodies().contains(body), this::bodies);
    return all(body).get(0);
  }

  Inbox await(int count) throws InterruptedException {
    Report.until(() -> bodies().size() >= count, this::bodies);
    return this;
  }

  void awaitRetry(String body, int times) throws InterruptedException {
    Report.until(() -> reconsumeTimes(body).contains(times), () -> reconsumeTimes(body));
  }
}
