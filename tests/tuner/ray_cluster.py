"""A real Ray cluster of one node, which keeps to this machine's loopback."""

import os
import select
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

# It waits on its standard input, and so ends with the tests however they do.
_HEAD = """
import sys, ray
resources = {"num_cpus": 3, "num_gpus": int(sys.argv[1]), "object_store_memory": 80 << 20}
context = ray.init("local", include_dashboard=False, **resources)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@contextmanager
def local_cluster(home, gpus=0):
    """Gives its address."""
    # Even with usage reports off, Ray asks the clouds' metadata services where it is, unless this file says.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with socket.create_server(("127.0.0.1", 0)) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
        # Ray reads that on import, which another test may have done.
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
        env |= {"no_proxy": "127.0.0.1", "HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", _HEAD, str(gpus)], env=env, text=True, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            patch.setenv("HOME", str(home))  # where the cluster has put its access token
            yield address
        assert not select.select([proxy], [], [], 0)[0], "Ray tried to reach another host"
