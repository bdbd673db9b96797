import static java.util.concurrent.TimeUnit.SECONDS;

import com.google.protobuf.ByteString;
import gantry.v1.*;
import io.grpc.*;
import java.util.*;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Supplier;

/** Sends, runs a transaction, and consumes until it is stopped. */
public class Shop {
  static final Set<Status.Code> PASSING = Set.of(Status.Code.UNAVAILABLE, Status.Code.DEADLINE_EXCEEDED);

  // Keepalive notices a connection that has gone silent.
  static final Channel channel =
      ManagedChannelBuilder.forTarget(System.getenv().getOrDefault("GANTRY_SERVER", "127.0.0.1:7440"))
          .usePlaintext()
          .keepAliveTime(10, SECONDS)
          .build();
  static final ProducerGrpc.ProducerBlockingStub producer = ProducerGrpc.newBlockingStub(channel);
  static final ConsumerGrpc.ConsumerBlockingStub consumer = ConsumerGrpc.newBlockingStub(channel);

  // Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands.
  static final Map<String, Outcome> outcomes = new ConcurrentHashMap<>();

  static <Result> Result retry(Supplier<Result> work) {
    while (true) {
      try {
        return work.get();
      } catch (StatusRuntimeException error) {
        if (!PASSING.contains(error.getStatus().getCode())) throw error;
        System.err.println("trying again: " + error.getMessage());
        LockSupport.parkNanos(SECONDS.toNanos(1));
      }
    }
  }

  static String send(String body, SendRequest.Builder request) {
    // The idempotency key makes it safe to send again.
    request.setTopic("orders").addMessages(Message.newBuilder()
        .setBody(ByteString.copyFromUtf8(body))
        .setOrderKey("order-17")
        .setIdempotencyKey(UUID.randomUUID().toString()));
    return retry(() -> producer.withDeadlineAfter(10, SECONDS).send(request.build())).getResults(0).getId();
  }

  static void end(String id, Outcome wanted) {
    var request = EndTransactionRequest.newBuilder().setId(id).setOutcome(outcomes.computeIfAbsent(id, key -> wanted));
    retry(() -> producer.withDeadlineAfter(10, SECONDS).endTransaction(request.build()));
  }

  static Void answerCheckBacks() {
    var request = CheckTransactionsRequest.newBuilder().setGroup("checkout").build();
    producer.checkTransactions(request).forEachRemaining(check -> {
      if (check.hasTransaction()) end(check.getTransaction().getId(), Outcome.OUTCOME_ROLLBACK);
    });
    return null;
  }

  static Void consume() {
    var request = PullRequest.newBuilder().setTopic("orders").setGroup("billing").setMaxMessages(16).build();
    consumer.pull(request).forEachRemaining(response -> {
      for (var message : response.getMessagesList()) {
        System.out.println("received " + message.getBody().toStringUtf8());
        var ack = AckRequest.newBuilder().addLeases(message.getLease()).build();
        retry(() -> consumer.withDeadlineAfter(10, SECONDS).ack(ack));
      }
    });
    return null;
  }

  public static void main(String[] args) {
    new Thread(() -> retry(Shop::answerCheckBacks)).start();
    send("placed", SendRequest.newBuilder());
    var half = SendRequest.newBuilder().setTransaction(TransactionOptions.newBuilder().setGroup("checkout"));
    end(send("paid", half), Outcome.OUTCOME_COMMIT);
    retry(Shop::consume);
  }
}
