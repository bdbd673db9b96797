import logging
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Thread

import grpc
from gantry.v1.consumer_pb2 import AckRequest, NackRequest, ReleaseRequest

PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INTERNAL)


def consume(stop, stub, request, handle):
    """Runs handle for each message, request.concurrency at a time. An exception from handle is a failed attempt."""
    done, members = SimpleQueue(), []

    def process(message):
        try:
            handle(message)
            done.put(message.lease)
        except Exception as error:
            settle(stub.Nack, NackRequest(leases=[message.lease], error=repr(error)))

    def acknowledge():
        while True:  # All that finished during the last call goes in the next one.
            settle(stub.Ack, AckRequest(leases=[done.get()] + [done.get() for _ in range(done.qsize())]))

    def leave():
        stop.wait()  # The broker then sends nothing new, and ends the pull once the rest is settled.
        settle(stub.Release, ReleaseRequest(members=members, end_pull=True))

    for task in (acknowledge, leave):
        Thread(target=task, daemon=True).start()
    while not stop.is_set():
        pool = ThreadPoolExecutor(request.concurrency)
        try:
            for response in stub.Pull(request):
                request.must_exist = True  # A reconnect must not bring a deleted group back.
                members = response.members or members
                if response.members and stop.is_set():
                    leave()
                for message in response.messages:
                    pool.submit(process, message)
        except grpc.RpcError as error:
            if error.code() not in PASSING:
                raise
            logging.warning("reconnecting: %s", error.details())
        finally:
            pool.shutdown(cancel_futures=True)  # The next pull may bring the same order keys.
        stop.wait(1)


def settle(call, request):
    try:
        call(request)
    except grpc.RpcError as error:
        logging.warning("could not settle: %s", error.details())
