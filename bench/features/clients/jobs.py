"""Takes the place of examples/python/shop.py, and consumes with that example's code. ../features.ts describes a job."""

import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Timer

import grpc
from consumer import consume
from gantry.v1 import admin_pb2, admin_pb2_grpc, consumer_pb2, consumer_pb2_grpc, producer_pb2, producer_pb2_grpc
from gantry.v1.transaction_pb2 import OUTCOME_COMMIT

if len(sys.argv) > 2:
    with open(sys.argv[2], "rb") as authority:
        tls = grpc.ssl_channel_credentials(authority.read())
    token = grpc.access_token_call_credentials(sys.argv[3])
    channel = grpc.secure_channel(sys.argv[1], grpc.composite_channel_credentials(tls, token))
else:
    channel = grpc.insecure_channel(sys.argv[1])
producer = producer_pb2_grpc.ProducerStub(channel)
consumer = consumer_pb2_grpc.ConsumerStub(channel)
admin = admin_pb2_grpc.AdminStub(channel)

FIELDS = {
    "none": lambda number: {},
    "orderKey": lambda number: {"order_key": f"key-{number % 10_000}"},
    "idempotencyKey": lambda number: {"idempotency_key": os.urandom(16).hex()},
    "delay": lambda number: {"delay_ms": 3_600_000},
}


def run(job):
    operation, topic, batch, count = job["operation"], job["topic"], int(job["batch"]), int(job["count"])
    body, over, firsts, handled = os.urandom(int(job["bodyBytes"])), Event(), itertools.count(0, batch), itertools.count(1)
    timer = Timer(int(job["ms"]) / 1000, over.set)

    def store(first, **more):
        request = producer_pb2.SendRequest(topic=topic, **more)
        for number in range(first, first + batch):
            request.messages.add(body=body, **FIELDS[job["field"]](number))
        return producer.Send(request).results[0].id

    def transaction(first):
        half = store(first, transaction={"group": "bench"})
        producer.EndTransaction(producer_pb2.EndTransactionRequest(id=half, outcome=OUTCOME_COMMIT))

    def cancel(first):
        producer.CancelDelayed(producer_pb2.CancelDelayedRequest(topic=topic, id=store(first)))

    def find(first):
        assert admin.FindMessages(admin_pb2.FindMessagesRequest(topic=topic, lookup_key=f"key-{first}")).messages

    def caller(call):
        done = 0
        while not over.is_set() and (first := next(firsts)) < count:
            call(first)
            done += batch
        return done

    def received(message):
        if (number := next(handled)) == 1:
            timer.start()
        if number == count:
            over.set()
        assert len(message.body) == len(body) and operation != "fail"

    calls = {"send": store, "transaction": transaction, "cancel": cancel, "find": find}
    if operation in calls:
        timer.start()
        with ThreadPoolExecutor(int(job["callers"])) as pool:
            return sum(pool.map(caller, [calls[operation]] * int(job["callers"])))
    if operation == "read":
        stream = consumer.Read(consumer_pb2.ReadRequest(topic=topic))
        for response in itertools.takewhile(lambda _: not over.is_set(), stream):
            for message in response.messages:
                received(message)
        stream.cancel()
    else:
        request = consumer_pb2.PullRequest(topic=topic, group=job["group"], concurrency=64, max_messages=8192, renew_leases=True)
        consume(over, consumer, request, received)
    return next(handled) - 1


for line in sys.stdin:
    start = time.perf_counter()
    messages = run(dict(word.split("=") for word in line.split()))
    print(json.dumps({"messages": messages, "seconds": time.perf_counter() - start}), flush=True)
