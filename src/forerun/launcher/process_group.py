"""Process groups that cannot outlive the launcher."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

# This leaves a shell in the group, which kills the group when its input closes. That happens
# however the launcher ends, and unlike PR_SET_PDEATHSIG it reaches grandchildren.
_GUARD = "trap '' HUP INT TERM USR1; exec 3<&0; { read -r _ <&3; kill -s KILL 0; } >&- 2>&- &"


@contextmanager
def guarded_process_group() -> Iterator[int]:
    """Yield the id of a new group, which is killed when the block or this process ends."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0
    ) as guard:
        guard.wait()
        yield guard.pid
