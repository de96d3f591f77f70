"""Maps a function over a throttled array."""

import time
from pathlib import Path

import submitit


def square(number):
    Path("begun").touch()
    while not Path("go").exists():
        time.sleep(0.05)
    return number * number


executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
executor.update_parameters(timeout_min=10, mem_gb=1, slurm_array_parallelism=2)
print([job.result() for job in executor.map_array(square, range(6))])
