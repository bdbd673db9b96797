import logging
import os
from pathlib import Path
from threading import Timer

import grpc
from grpc import StatusCode

# A call that fails with one of these is worth repeating. A proxy's reset shows as INTERNAL.
PASSING = (StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED, StatusCode.INTERNAL, StatusCode.DEADLINE_EXCEEDED)


def connect():
    """Returns a channel that retries unary calls."""
    options = {
        "grpc.service_config": (Path(__file__).parent / "../service-config.json").read_text(),
        "grpc.max_reconnect_backoff_ms": 2_000,
        # Keepalive notices a connection that has gone silent.
        "grpc.keepalive_time_ms": 10_000,
        "grpc.http2.max_pings_without_data": 0,
    }
    return grpc.insecure_channel(os.environ.get("GANTRY_SERVER", "127.0.0.1:7440"), list(options.items()))


def settle(call, request):
    """Goes on repeating a failed call in the background, since the broker renews a lease until it is settled."""
    try:
        call(request)
    except grpc.RpcError as error:
        logging.warning("could not settle: %s", error.details())
        if error.code() in PASSING:
            timer = Timer(1, settle, [call, request])
            timer.daemon = True
            timer.start()
