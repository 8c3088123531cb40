"""Run one dask-sbc command on workers that Slurm starts for it.

    python deploy/slurm/launch.py --tls tls --interface ib0 --jobs 8 -- score footage --reference ref.zarr -o results

The queue, the account and the like come from `jobqueue.slurm` in Dask's configuration.
"""

import signal
from pathlib import Path
from typing import Any

import click
import dask.config
from distributed import Client, Security, SpecCluster

from dask_sbc.cli.main import main
from dask_sbc.cli.terminal import exiting_on_errors, interruptible, traceback_option
from dask_sbc.cluster.connect import closing_quietly

GRACE_SECONDS = 25  # to cancel the jobs after a signal; Slurm sends SIGKILL 30 s after SIGTERM by default


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--tls", required=True, type=click.Path(exists=True, path_type=Path), help="From make-certificates.")
@click.option("--interface", required=True, help="The network interface that this node and the others share.")
@click.option("--jobs", default=4, help="Slurm jobs to submit.")
@click.option("--cores", default=8, help="Workers in each job, of one core each.")
@click.option("--memory", default="16GiB", help="Memory of each job.")
@click.option("--walltime", default="08:00:00", help="Time limit of each job.")
@traceback_option
@click.argument("command", nargs=-1, required=True)
def launch(jobs: int, traceback: bool, command: tuple[str, ...], **options: Any) -> None:
    with (
        exiting_on_errors(traceback),
        interruptible(GRACE_SECONDS),
        closing_quietly(slurm_cluster(**options)) as cluster,
        Client(cluster),
    ):
        click.echo(f"Dashboard: http://127.0.0.1:{cluster.scheduler.http_server.port}/composition", err=True)
        cluster.scale(jobs=jobs)
        main(["--traceback"] * traceback + list(command), prog_name="dask-sbc")


def slurm_cluster(tls: Path, interface: str, cores: int, memory: str, walltime: str) -> SpecCluster:
    handler = signal.getsignal(signal.SIGINT)
    from dask_jobqueue import SLURMCluster

    signal.signal(signal.SIGINT, handler)  # that import makes Ctrl-C exit with status 0
    files = {
        f"tls_{role}_{kind}": str(tls.resolve() / role / f"{kind}.pem")
        for role in ("scheduler", "worker", "client")
        for kind in ("cert", "key")
    }
    return SLURMCluster(
        cores=cores,
        processes=cores,
        memory=memory,
        walltime=walltime,
        interface=interface,
        protocol="tls://",
        security=Security(require_encryption=True, tls_ca_file=str(tls.resolve() / "client/ca.pem"), **files),
        # Dashboards have no login, and other users share the network.
        scheduler_options={"dashboard_address": "127.0.0.1:0", "preload": ["dask_sbc.cluster.dashboard"]},
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        job_script_prologue=[
            "export DASK_SBC__TUNE_ALLOCATOR=True",
            *(dask.config.get("jobqueue.slurm.job-script-prologue", None) or []),
        ],
    )


if __name__ == "__main__":
    launch()
