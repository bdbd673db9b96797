import logging
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Thread

import grpc
from connection import PASSING, settle
from gantry.v1.consumer_pb2 import AckRequest, NackRequest, ReleaseRequest


def consume(stop, stub, request, handle):
    """Runs handle for each message, request.concurrency at a time. An exception from handle is a failed attempt."""
    done, waiting, members = SimpleQueue(), {}, []

    def process(lease):
        if (message := waiting.pop(lease, None)) is None:
            return
        try:
            handle(message)
            done.put(lease)
        except BaseException as error:
            settle(stub.Nack, NackRequest(leases=[lease], error=repr(error)[:1000]))

    def acknowledge():
        while True:  # All that finished during the last call goes in the next one.
            settle(stub.Ack, AckRequest(leases=[done.get()] + [done.get() for _ in range(done.qsize())]))

    def leave():
        stop.wait()  # The broker then sends nothing new, and ends the pull once the rest is settled.
        settle(stub.Release, ReleaseRequest(members=members, end_pull=True))

    Thread(target=acknowledge, daemon=True).start()
    Thread(target=leave, daemon=True).start()
    while not stop.is_set():
        pool = ThreadPoolExecutor(request.concurrency)
        try:
            for response in stub.Pull(request):
                request.must_exist = True  # A reconnect must not bring a deleted group back.
                members = response.members or members
                if response.members and stop.is_set():
                    leave()
                for lease in response.withdrawn_leases:
                    waiting.pop(lease, None)
                for message in response.messages:
                    waiting[message.lease] = message
                    pool.submit(process, message.lease)
        except grpc.RpcError as error:
            if error.code() not in PASSING:
                raise
            logging.warning("reconnecting: %s", error.details())
        finally:
            waiting.clear()  # Their leases ended with the stream.
            pool.shutdown()  # The next pull may bring the same order keys.
        stop.wait(1)
