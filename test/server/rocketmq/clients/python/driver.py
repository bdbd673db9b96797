"""Runs the commands of ../../driver.ts with the official Python client."""
import json
import os
import sys
import threading

from rocketmq import (ClientConfiguration, ConsumeResult, Credentials, FilterExpression, Message, MessageListener,
                      Producer, PushConsumer, SimpleConsumer, TransactionChecker, TransactionResolution)
from rocketmq.grpc_protocol import FilterType

clients, transactions, received = {}, {}, {}
output = threading.Lock()


def emit(line):
    with output:
        print(json.dumps(line), flush=True)


def view(message):
    return {"id": message.message_id, "topic": message.topic, "body": message.body.decode(), "tag": message.tag or "",
            "keys": sorted(message.keys), "group": message.message_group or "", "properties": dict(message.properties),
            "attempt": message.delivery_attempt}


class Callbacks(MessageListener, TransactionChecker):
    def __init__(self, client):
        self.client = client

    def consume(self, message):
        emit({"client": self.client, "message": view(message)})
        fails = message.delivery_attempt <= int(message.properties.get("failures", 0))
        return ConsumeResult.FAILURE if fails else ConsumeResult.SUCCESS

    def check(self, message):
        emit({"client": self.client, "message": view(message)})
        commits = message.properties.get("outcome") == "commit"
        return TransactionResolution.COMMIT if commits else TransactionResolution.ROLLBACK


def open_client(c):
    credentials = Credentials(c["key"], c["secret"])
    configuration = ClientConfiguration(c["endpoints"], credentials, c["namespace"], request_timeout=c["timeoutS"])
    subscription = {c["topic"]: FilterExpression(c["filter"], FilterType.SQL if c["sql"] else FilterType.TAG)}
    callbacks = Callbacks(c["client"])
    if c["kind"] == "producer":
        client = Producer(configuration, [c["topic"]], checker=callbacks, tls_enable=c["tls"])
    elif c["kind"] == "simple":
        client = SimpleConsumer(configuration, c["group"], subscription, await_duration=1, tls_enable=c["tls"])
    else:
        client = PushConsumer(configuration, c["group"], callbacks, subscription, tls_enable=c["tls"])
    client.startup()
    clients[c["client"]] = client


def send(c):
    message, producer = Message(), clients[c["client"]]
    message.topic, message.body = c["topic"], c["body"].encode()
    if c["tag"]:
        message.tag = c["tag"]
    if c["group"]:
        message.message_group = c["group"]
    if c["deliverAtMs"]:
        message.delivery_timestamp = c["deliverAtMs"] // 1000
    for key in c["keys"]:
        message.keys = key
    for name, value in c["properties"].items():
        message.add_property(name, value)
    transaction = producer.begin_transaction() if c["transaction"] else None
    receipt = producer.send(message, transaction)
    transactions[receipt.message_id] = transaction
    return {"id": receipt.message_id, "recallHandle": receipt.recall_handle or ""}


def receive(c):
    messages = clients[c["client"]].receive(c["max"], c["invisibleS"]) or []
    received.update({c["client"] + message.message_id: message for message in messages})
    return [view(message) for message in messages]


def quietly(action):
    def command(c):
        action(c)
    return command


COMMANDS = {
    "open": open_client,
    "send": send,
    "receive": receive,
    "commit": quietly(lambda c: transactions[c["id"]].commit()),
    "rollback": quietly(lambda c: transactions[c["id"]].rollback()),
    "recall": lambda c: clients[c["client"]].recall_message(c["topic"], c["recallHandle"]),
    "ack": quietly(lambda c: clients[c["client"]].ack(received[c["client"] + c["id"]])),
    "change": quietly(
        lambda c: clients[c["client"]].change_invisible_duration(received[c["client"] + c["id"]], c["invisibleS"])),
    "close": quietly(lambda c: clients[c["client"]].shutdown()),
}


def run(c):
    try:
        emit({"call": c["call"], "result": COMMANDS[c["command"]](c)})
    except Exception as error:
        emit({"call": c["call"], "error": f"{error!r} {error}"})


for line in sys.stdin:
    threading.Thread(target=run, args=(json.loads(line),), daemon=True).start()
os._exit(0)
