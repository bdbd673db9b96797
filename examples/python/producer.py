import logging
import uuid
from copy import deepcopy

import grpc
from gantry.v1.producer_pb2 import CheckTransactionsRequest, EndTransactionRequest
from gantry.v1.transaction_pb2 import OUTCOME_COMMIT, OUTCOME_ROLLBACK


def send(stub, request):
    """Stores a batch, and returns once it is on disk.

    The channel retries it, so a message with no idempotency key gets a random one. After an error, part of the batch
    may be stored: only keys of your own make it safe to repeat.
    For speed, put hundreds of messages in a batch, and call it from several threads.
    """
    request, prefix = deepcopy(request), uuid.uuid4().hex
    if not request.HasField("transaction"):  # A spare half message is rolled back.
        for index, message in enumerate(request.messages):
            message.idempotency_key = message.idempotency_key or f"{prefix}{index}"
    results = stub.Send(request).results
    for index, result in enumerate(results):
        if result.HasField("error"):
            raise RuntimeError(f"message {index}: {result.error}")
    return results


# Stands for a table in your database, with the transaction's id as its primary key. The first outcome stands.
outcomes = {}


def end_transaction(stub, transaction_id, wanted):
    """Fails a commit if a check-back has rolled the transaction back first. Undo your work then."""
    outcome = outcomes.setdefault(transaction_id, wanted)
    if wanted == OUTCOME_COMMIT and outcome != wanted:
        raise RuntimeError(f"transaction {transaction_id} was rolled back")
    stub.EndTransaction(EndTransactionRequest(id=transaction_id, outcome=outcome))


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
