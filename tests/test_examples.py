import re
import subprocess
import sys

import pytest

from tests.processes import ROOT, TIMEOUT_SECONDS, launch

SCRIPT = ROOT / "examples/train_job.py"


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  loss (\S+)", output)}


@pytest.mark.slow
def test_the_job_resumes_on_other_process_counts_with_the_same_losses(tmp_path):
    def alone(directory, steps):
        command = [sys.executable, SCRIPT, tmp_path / directory, "--steps", str(steps)]
        return losses_in(subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS))

    with launch(SCRIPT, tmp_path / "run", "--steps", 4, "--save-every", 3, devices=2) as job:
        assert job.wait() == 0, job.output
        first = losses_in(job.output)
    rest, uninterrupted = alone("run", 8), alone("other", 8)
    assert (list(first), list(rest)) == ([1, 2, 3, 4], [5, 6, 7, 8])
    assert first | rest == pytest.approx(uninterrupted, rel=1e-4)
    assert uninterrupted[8] < uninterrupted[1] - 0.5
