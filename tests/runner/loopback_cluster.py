"""A real two-node Ray cluster that talks to nothing but 127.0.0.1.

Run as a program with `environment(...)`. It prints its address, kills its second node when it
reads a line, and ends its own processes when its input closes.
"""

import sys


def environment(folder):
    """For the cluster and for whoever joins it."""
    return {
        # Otherwise Ray finds a node's address by connecting a socket to 8.8.8.8.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "HOME": str(folder),  # The cluster's token is made here.
        "RAY_worker_niceness": "0",  # Or actors starve beside other tests.
        "RAY_TMPDIR": str(folder),
    }


def serve():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, this server asks the clouds' metadata
    # addresses which cloud it is on. Actors do not need it.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None
    # A count that is given is not detected, and detecting a TPU asks a metadata address too.
    node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}
    quick_to_notice = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 4,
    }
    cluster = Cluster()
    cluster.add_node(
        **node, include_dashboard=False, no_monitor=True, _system_config=quick_to_notice
    )
    second = cluster.add_node(**node)
    print(f"address {cluster.address}", flush=True)
    if sys.stdin.readline():
        cluster.remove_node(second, allow_graceful=False)
        sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    serve()
