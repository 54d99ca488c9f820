"""A local Ray cluster that serves tensorserve: python -m tests.ray_cluster PORT REPLICAS

SIGHUP scales it down to one replica.
"""

import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

if __name__ == "__main__":
    # Keep the cluster on loopback and silent. Unless this file names a provider, Ray asks the
    # clouds' metadata addresses where it is running, even with usage reports switched off.
    home = tempfile.TemporaryDirectory()
    Path(home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ |= {
        "HOME": home.name,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }

    import ray
    from ray import serve

    from tensorserve.ray_serve import build

    port, replicas = map(int, sys.argv[1:])
    ray.init(
        num_cpus=replicas,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=2**28,
    )
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(build({"min_replicas": replicas, "max_replicas": replicas}))
    hung_up = threading.Event()
    signal.signal(signal.SIGHUP, lambda *_: hung_up.set())
    hung_up.wait()
    serve.run(build({"min_replicas": 1, "max_replicas": 1}))
    signal.pause()
