"""A batch in which some jobs go wrong, and what each must give. Every flood is bounded."""

from collections.abc import Sequence

from hutchbox import Job, JobResult

MEMORY = "128M"
# Only the jobs that loop are meant to meet a time limit, however slow the machine is.
PATIENCE_SECONDS = 240
# Fails if another job has been in this sandbox.
FRESH = "import os; os.mkdir('/tmp/used')\n"

FAULTS = [
    ("timeout", Job("while True: pass", timeout=0.2)),
    ("crash", Job("import os; os.kill(os.getpid(), 11)")),
    ("memory", Job("hog = b'x' * (512 << 20)")),
    ("error", Job("1 / 0")),
    ("timeout", Job(command="while :; do :; done", timeout=0.2)),
    ("crash", Job("import os; os._exit(0)")),
]


def mixed(count: int, every: int) -> list[tuple[str | Job, tuple[str, str | None]]]:
    """Programs with their status and value. One in `every` goes wrong."""
    batch: list[tuple[str | Job, tuple[str, str | None]]] = []
    for n in range(count):
        if n % every == every - 1:
            status, job = FAULTS[n // every % len(FAULTS)]
            batch.append((job, (status, None)))
        else:
            batch.append((f"{FRESH}{n} * {n}", ("ok", str(n * n))))
    return batch


def outcomes(results: Sequence[JobResult]) -> list[tuple[str, str | None]]:
    return [(result.status, result.text) for result in results]
