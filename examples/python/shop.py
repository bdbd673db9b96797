"""Sends, runs a transaction, and consumes until it is stopped."""

import signal
import time
from threading import Event, Thread

from connection import connect
from consumer import consume
from gantry.v1.consumer_pb2 import PullRequest
from gantry.v1.consumer_pb2_grpc import ConsumerStub
from gantry.v1.message_pb2 import Message
from gantry.v1.producer_pb2 import SendRequest
from gantry.v1.producer_pb2_grpc import ProducerStub
from gantry.v1.transaction_pb2 import OUTCOME_COMMIT, TransactionOptions
from producer import answer_check_backs, end_transaction, send


def bill(message):
    if not message.body:
        raise ValueError("the order is empty")
    print(f"received {message.body.decode()}\n", end="", flush=True)
    time.sleep(1)  # Stands for your work.


def order(body, transaction=None):
    message = Message(body=body, order_key="order-17")
    return SendRequest(topic="orders", messages=[message], transaction=transaction)


stop = Event()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: stop.set())
channel = connect()

producer = ProducerStub(channel)
Thread(target=answer_check_backs, args=[stop, producer, "checkout"], daemon=True).start()
send(producer, order(b"placed"))
[half] = send(producer, order(b"paid", TransactionOptions(group="checkout")))
end_transaction(producer, half.id, OUTCOME_COMMIT)

request = PullRequest(topic="orders", group="billing", concurrency=32, max_messages=8192, renew_leases=True)
consume(stop, ConsumerStub(channel), request, bill)
