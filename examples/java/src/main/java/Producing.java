import gantry.v1.*;
import io.grpc.*;
import java.util.*;
import java.util.concurrent.*;

record Producing(ProducerGrpc.ProducerBlockingStub stub) {
  /** Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands. */
  static final Map<String, Outcome> outcomes = new ConcurrentHashMap<>();

  /**
   * Stores a batch, and returns once it is on disk. The channel retries it, so a message with no idempotency key gets a
   * random one. After an error, part of the batch may be stored: only keys of your own make it safe to repeat.
   * For speed, put hundreds of messages in a batch, and call it from several threads.
   */
  List<SendResult> send(SendRequest.Builder request) {
    var keyed = request.clone();
    var prefix = UUID.randomUUID().toString();
    // A half message needs no key: a spare one is rolled back.
    for (int index = 0; index < keyed.getMessagesCount() && !keyed.hasTransaction(); index++) {
      var message = keyed.getMessagesBuilder(index);
      if (message.getIdempotencyKey().isEmpty()) message.setIdempotencyKey(prefix + index);
    }
    var results = stub.send(keyed.build()).getResultsList();
    for (var result : results) {
      if (result.hasError()) throw new RuntimeException("message " + results.indexOf(result) + ": " + result.getError());
    }
    return results;
  }

  /** Fails a commit if a check-back has rolled the transaction back first. Undo your work then. */
  void endTransaction(String id, Outcome wanted) {
    var outcome = outcomes.computeIfAbsent(id, key -> wanted);
    if (wanted == Outcome.OUTCOME_COMMIT && outcome != wanted) {
      throw new IllegalStateException("transaction " + id + " was rolled back");
    }
    stub.endTransaction(EndTransactionRequest.newBuilder().setId(id).setOutcome(outcome).build());
  }

  /** Rolls back each transaction of the group that has no outcome when the broker asks about it. */
  Void answerCheckBacks(String group) throws Exception {
    var request = CheckTransactionsRequest.newBuilder().setGroup(group).build();
    while (true) {
      // Closing the context cancels the stream, if it was an answer that failed.
      try (var context = Context.current().withCancellation()) {
        context.call(() -> stub.checkTransactions(request)).forEachRemaining(check -> {
          if (check.hasTransaction()) endTransaction(check.getTransaction().getId(), Outcome.OUTCOME_ROLLBACK);
        });
      } catch (StatusRuntimeException error) {
        System.err.println("reconnecting: " + error.getMessage());
      }
      Thread.sleep(1000);
    }
  }
}
