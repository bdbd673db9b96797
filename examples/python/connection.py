import logging
import os
from pathlib import Path

import grpc

# A stream that ends with one of these is worth opening again. A proxy's reset shows as INTERNAL.
PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INTERNAL)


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
    """Logs a call that has failed for good. Its messages come again."""
    try:
        call(request)
    except grpc.RpcError as error:
        logging.warning("could not settle: %s", error.details())
