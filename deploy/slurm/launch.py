"""Run one dask-sbc command on workers that Slurm starts for it.

    python deploy/slurm/launch.py --tls tls --interface ib0 --jobs 8 -- score footage --reference ref.zarr -o results

The queue, the account and the like come from `jobqueue.slurm` in Dask's configuration.
"""

from pathlib import Path

import click
import dask.config
from dask_jobqueue import SLURMCluster
from distributed import Client, Security

from dask_sbc.cli.main import main


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--tls", required=True, type=click.Path(exists=True, path_type=Path), help="From make-certificates.")
@click.option("--interface", required=True, help="The network interface that this node and the others share.")
@click.option("--jobs", default=4, help="Slurm jobs to submit.")
@click.option("--cores", default=8, help="Workers in each job, of one core each.")
@click.option("--memory", default="16GiB", help="Memory of each job.")
@click.option("--walltime", default="08:00:00", help="Time limit of each job.")
@click.argument("command", nargs=-1, required=True)
def launch(tls: Path, interface: str, jobs: int, cores: int, memory: str, walltime: str, command: tuple[str]) -> None:
    files = {
        f"tls_{role}_{kind}": str(tls.resolve() / role / f"{kind}.pem")
        for role in ("scheduler", "worker", "client")
        for kind in ("cert", "key")
    }
    cluster = SLURMCluster(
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
    with cluster, Client(cluster):
        click.echo(f"Dashboard: http://127.0.0.1:{cluster.scheduler.http_server.port}/composition", err=True)
        cluster.scale(jobs=jobs)
        main(command, prog_name="dask-sbc")


if __name__ == "__main__":
    launch()
