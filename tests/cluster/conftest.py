import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

LOCAL_SLURM = Path(__file__).with_name("local-slurm")


@pytest.fixture(scope="session")
def cluster(isolated_environment):
    """A real two-node Slurm on loopback. It is never a cluster that the user already has."""
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        assert not os.environ.get("REQUIRE_SLURM"), "Slurm is not installed"
        pytest.skip("needs slurmctld, slurmd, slurm-client and munge")
    folder = Path(tempfile.mkdtemp(prefix="slurm"))  # short, because it holds sockets
    subprocess.run([LOCAL_SLURM, "up", folder], check=True, stdout=subprocess.DEVNULL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        yield folder
        subprocess.run([LOCAL_SLURM, "down", folder], check=True)
    shutil.rmtree(folder)
