"""Running a Slurm job's step, and putting the job back in the queue when its time runs out."""

import os
import signal
import subprocess
from collections.abc import Sequence

from lit_ceq.progress import say
from lit_ceq.runs.launch import slurm_job_id
from lit_ceq.runs.stopping import REQUEUE_EXIT_CODE, handling_stop_signals


def run_and_requeue(command: Sequence[str], limit: int) -> int:
    """Return the command's exit code, after requeueing the job if SIGUSR1 cut the command short.

    SIGTERM means a preemption or a cancellation. Slurm sends it to the tasks too and decides
    about requeueing itself, so this process only stays to let them save.
    """
    received: set[int] = set()
    with subprocess.Popen(command) as process:

        def note(number: int, _frame: object) -> None:
            received.add(number)
            if number == signal.SIGUSR1:
                process.send_signal(number)

        with handling_stop_signals(note):
            code = process.wait()
    # A task that gets the signal while Python starts dies of it.
    cut_short = code in (REQUEUE_EXIT_CODE, 128 + signal.SIGUSR1) or signal.SIGUSR1 in received
    job = slurm_job_id()
    if code and cut_short and job and signal.SIGTERM not in received:
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if restarts < limit:
            say(f"Requeueing job {job}: restart {restarts + 1} of at most {limit}.")
            subprocess.run(["scontrol", "requeue", job], check=False)
        else:
            say(f"Job {job} has reached its limit of {limit} restarts. Submit it again to go on.")
    return code if code >= 0 else 128 - code
