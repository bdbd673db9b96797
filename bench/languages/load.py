"""Takes the place of examples/python/shop.py. main.ts explains the arguments."""

import itertools
import random
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from connection import connect
from consumer import consume
from gantry.v1.consumer_pb2 import PullRequest
from gantry.v1.consumer_pb2_grpc import ConsumerStub
from gantry.v1.message_pb2 import Message
from gantry.v1.producer_pb2 import SendRequest
from gantry.v1.producer_pb2_grpc import ProducerStub
from producer import send

topic = sys.argv[1]
senders, batches, batch_size, body_bytes, rounds, order_keys = map(int, sys.argv[2:])
body = bytes(body_bytes)
channel = connect()
producer = ProducerStub(channel)


def message():
    if not order_keys:
        return Message(body=body)
    return Message(body=body, order_key=str(random.randrange(order_keys)), idempotency_key=str(uuid.uuid4()))


def send_batch(_):
    send(producer, SendRequest(topic=topic, messages=[message() for _ in range(batch_size)]))


def handle(_):
    if next(handled) == senders * batches * batch_size:
        stop.set()


for _ in range(rounds):
    print("start", flush=True)
    with ThreadPoolExecutor(senders) as pool:
        list(pool.map(send_batch, range(senders * batches)))
    print("sent", flush=True)

    stop, handled = Event(), itertools.count(1)
    request = PullRequest(topic=topic, group="bench", concurrency=32, max_messages=8192, renew_leases=True)
    consume(stop, ConsumerStub(channel), request, handle)
    print("consumed", flush=True)
time.sleep(3600)
