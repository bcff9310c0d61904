"""A process that keeps forking and exiting can stay ahead of a walk through /proc.

It slips past a careless one about every tenth time, so each test takes many turns.
"""

import pytest

import outer

pytestmark = [pytest.mark.once, pytest.mark.slow]

TURNS = 20
# Holds a file open under an ever new process id. When told to, it says that it is alive.
RUNNER = r"""
#include <fcntl.h>
#include <time.h>
#include <unistd.h>
int main(int count, char **words) {
  time_t end = time(0) + 20;
  if (open(words[1], O_RDONLY) < 0) return 1;
  while (time(0) < end && access("/tmp/answer", F_OK))
    if (fork() > 0) _exit(0);
  return creat("/tmp/alive", 0600) < 0;
}
"""
RUN = "$PWD/bin/runner $PWD/data/note >/dev/null 2>&1"
LEAVE_RUNNING = f'hutch exec $box -- sh -c "{RUN}"'
ENDINGS = {
    "timeout": f'hutch exec --timeout 100ms $box -- sh -c "{RUN}; sleep 20"; [ $? = 124 ]',
    "revoke": f"{LEAVE_RUNNING} && hutch revoke $box --path data",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_process_that_keeps_forking_is_ended(hutch, ending):
    hutch.write("runner.c", RUNNER)
    hutch.write("data/note", "text")
    hutch.mkdir("bin")
    assert hutch.outside("gcc", "-static", "-O", "runner.c", "-o", "bin/runner").code == 0

    def survivors(action, turns, hundredths):
        wait = f"for i in `seq {hundredths}`; do [ -e /tmp/alive ] || sleep 0.01; done"
        script = f"""for turn in `seq {turns}`; do
            box=`hutch start --ro bin --ro data`
            {{ {action}; }} >&2 || exit
            hutch exec $box -- sh -c 'touch /tmp/answer; {wait}; ls /tmp'
            hutch stop $box
        done; echo finished"""
        names = outer.with_own_processes(hutch).outside("sh", "-c", script).out.split()
        assert names[-1:] == ["finished"]
        return names.count("alive")

    assert survivors(LEAVE_RUNNING, 1, 1000) == 1
    assert survivors(ENDINGS[ending], TURNS, 5) == 0
