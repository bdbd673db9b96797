"""Sends, runs a transaction, and consumes until it is stopped."""

import os
import sys
import threading
import time
import uuid

import grpc
from gantry.v1.consumer_pb2 import AckRequest, PullRequest
from gantry.v1.consumer_pb2_grpc import ConsumerStub
from gantry.v1.message_pb2 import Message
from gantry.v1.producer_pb2 import CheckTransactionsRequest, EndTransactionRequest, SendRequest
from gantry.v1.producer_pb2_grpc import ProducerStub
from gantry.v1.transaction_pb2 import OUTCOME_COMMIT, OUTCOME_ROLLBACK, TransactionOptions

PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)

# Keepalive notices a connection that has gone silent.
channel = grpc.insecure_channel(
    os.environ.get("GANTRY_SERVER", "127.0.0.1:7440"),
    [("grpc.keepalive_time_ms", 10_000), ("grpc.max_reconnect_backoff_ms", 2_000)],
)
producer = ProducerStub(channel)
consumer = ConsumerStub(channel)

# Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands.
outcomes = {}


def retry(work):
    while True:
        try:
            return work()
        except grpc.RpcError as error:
            if error.code() not in PASSING:
                raise
            print("trying again:", error.details(), file=sys.stderr)
            time.sleep(1)


def send(body, transaction=None):
    # The idempotency key makes it safe to send again.
    message = Message(body=body, order_key="order-17", idempotency_key=str(uuid.uuid4()))
    request = SendRequest(topic="orders", messages=[message], transaction=transaction)
    return retry(lambda: producer.Send(request, timeout=10)).results[0].id


def end(transaction_id, wanted):
    request = EndTransactionRequest(id=transaction_id, outcome=outcomes.setdefault(transaction_id, wanted))
    retry(lambda: producer.EndTransaction(request, timeout=10))


def answer_check_backs():
    for check in producer.CheckTransactions(CheckTransactionsRequest(group="checkout")):
        if check.HasField("transaction"):
            end(check.transaction.id, OUTCOME_ROLLBACK)


def consume():
    stream = consumer.Pull(PullRequest(topic="orders", group="billing", max_messages=16))
    try:
        for response in stream:
            for message in response.messages:
                print("received", message.body.decode(), flush=True)
                consumer.Ack(AckRequest(leases=[message.lease]), timeout=10)
    finally:
        stream.cancel()  # Hands back what was not acknowledged.


threading.Thread(target=retry, args=[answer_check_backs], daemon=True).start()
send(b"placed")
end(send(b"paid", TransactionOptions(group="checkout")), OUTCOME_COMMIT)
retry(consume)
