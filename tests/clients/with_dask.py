"""Scales from one worker to three, and sums squares on them."""

import time
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Client

loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
worker = ["--no-dashboard", "--host 127.0.0.1", "--dashboard-address 127.0.0.1:0"]
with (
    SLURMCluster(cores=1, memory="1GB", scheduler_options=loopback, worker_extra_args=worker) as cluster,
    Client(cluster) as client,
):
    cluster.scale(jobs=1)
    client.wait_for_workers(1)
    Path("begun").touch()
    while not Path("go").exists():
        time.sleep(0.05)
    cluster.scale(jobs=3)
    client.wait_for_workers(3)
    total = client.submit(sum, client.map(lambda number: number * number, range(100)))
    print(f"{len(client.nthreads())} workers: {total.result()}")
