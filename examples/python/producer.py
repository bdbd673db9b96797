import logging

import grpc
from gantry.v1.producer_pb2 import CheckTransactionsRequest, EndTransactionRequest
from gantry.v1.transaction_pb2 import OUTCOME_ROLLBACK


def send(stub, request):
    """Stores a batch, and returns once it is on disk.

    The channel retries it, so give a message an idempotency key if it must not be stored twice.
    For speed, put hundreds of messages in a batch, and call it from several threads.
    """
    results = stub.Send(request).results
    for index, result in enumerate(results):
        if result.HasField("error"):
            raise RuntimeError(f"message {index}: {result.error}")
    return results


# Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands.
outcomes = {}


def end_transaction(stub, transaction_id, wanted):
    stub.EndTransaction(EndTransactionRequest(id=transaction_id, outcome=outcomes.setdefault(transaction_id, wanted)))


def answer_check_backs(stop, stub, group):
    """Rolls back each transaction of the group that has no outcome when the broker asks about it."""
    while not stop.is_set():
        checks = stub.CheckTransactions(CheckTransactionsRequest(group=group))
        try:
            for check in checks:
                if check.HasField("transaction"):
                    end_transaction(stub, check.transaction.id, OUTCOME_ROLLBACK)
        except grpc.RpcError as error:
            logging.warning("reconnecting: %s", error.details())
            checks.cancel()
        stop.wait(1)
