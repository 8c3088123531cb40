"""Sources, reference and results in S3, with credentials in each process's environment and nowhere else."""

import json
import pickle
from pathlib import Path

import dask.config
import pytest
import s3fs
import zarr

import dask_sbc as sbc
from dask_sbc import SbcError
from dask_sbc.store.folder import Folder
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from tests.support import object_store, stores, synthetic
from tests.support.processes import Cluster, Process, free_port, listens, wait_until


class Bucket:
    def __init__(self, folder):
        self.port, self._faults = free_port(), folder / "faults.json"
        self.environment = object_store.environment(f"http://127.0.0.1:{self.port}")
        self.server = Process(
            folder / "s3.log", self.environment, object_store.serve, "127.0.0.1", self.port, self._faults
        )

    def fail(self, pattern, every, status, code):
        self._faults.write_text(json.dumps([pattern, every, status, code]))

    def mend(self):
        self._faults.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    bucket = Bucket(tmp_path_factory.mktemp("s3"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in bucket.environment.items():
                patch.setenv(name, value)
            wait_until(lambda: listens(bucket.port))
            bucket.files = s3fs.S3FileSystem(use_listings_cache=False)
            bucket.files.mkdir("bucket")
            yield bucket
    finally:
        bucket.server.kill()


@pytest.fixture(scope="module")
def expected(tmp_path_factory, bucket, session_client):
    """The findings of a local run. Its sources are then moved to S3."""
    folder = tmp_path_factory.mktemp("local")
    for seed in range(4):
        synthetic.write_video(folder / f"{'normal' if seed < 2 else 'new'}/{seed}.mp4", synthetic.clip(seed % 3))
    with session_client.as_current(), dask.config.set({"sbc.block": [4, 8, 8]}):
        found = stores.findings(sbc.score(folder / "new", folder / "normal", folder / "results"))
    for path in list(folder.glob("n*/*.mp4")):
        bucket.files.pipe(f"bucket/{path.relative_to(folder)}", path.read_bytes())
        path.unlink()
    return found


def _keep_tasks(dask_scheduler, file):
    from distributed import SchedulerPlugin

    class Keeper(SchedulerPlugin):
        def update_graph(self, scheduler, *, tasks, **_):
            with open(file, "ab") as kept:
                kept.write(pickle.dumps([scheduler.tasks[key].run_spec for key in tasks]))

    dask_scheduler.add_plugin(Keeper(), name="keeper")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bucket, expected):
    settings = bucket.environment | {"DASK_SBC__BLOCK": "[4, 8, 8]"}
    with Cluster(tmp_path_factory.mktemp("cluster"), settings) as cluster:
        with cluster.client() as client:
            client.run_on_scheduler(_keep_tasks, file=cluster.folder / "tasks.pickle")
        cluster.run("fit", "s3://bucket/normal", "-o", "s3://bucket/reference")
        yield cluster


@pytest.fixture
def output(request, bucket):
    yield f"s3://bucket/{request.node.originalname}-{id(request)}"
    bucket.mend()


def score(output, sources="s3://bucket/new"):
    return "score", sources, "--reference", "s3://bucket/reference", "-o", output


def test_a_run_on_s3_equals_a_local_one_and_leaks_no_credential(cluster, bucket, expected, output):
    cluster.run("ingest", "s3://bucket/new", "-o", "s3://bucket/corpus")
    cluster.run(*score(output, "s3://bucket/corpus"))
    assert stores.findings(sbc.open_results(output)) == expected
    stored = bucket.files.cat(bucket.files.find("bucket"))
    local = {path.name: path.read_bytes() for path in cluster.folder.iterdir() if path.is_file()}
    assert b"s3://bucket/reference" in local["tasks.pickle"]
    secrets = object_store.ACCESS_KEY.encode(), object_store.SECRET.encode()
    assert not [name for name, data in (stored | local).items() if any(secret in data for secret in secrets)]


def test_tables_of_many_rows_are_added_to_merged_and_reclaimed(bucket, output, tmp_path, client, monkeypatch):
    monkeypatch.setattr("dask_sbc.store.rows.TAIL_ROWS", 2)
    monkeypatch.setattr("dask_sbc.store.rows.CHUNK_ROWS", 2)
    monkeypatch.setattr("dask_sbc.store.rows._CHUNKS_PER_SHARD", 2)

    def filled(store):
        for first in range(0, 12, 3):
            pictures = {f"{seed:02}": synthetic.image(seed, 16, 16) for seed in range(first, first + 3)}
            sbc.score(pictures, sbc.fit(pictures, f"{store}/reference", append=True), f"{store}/results")
        for name in "reference", "results":
            assert reclaim(folder := Folder.at(f"{store}/{name}")) and len((folder / "rows").names()) > 1
        return stores.findings(sbc.open_results(f"{store}/results"))

    found = filled(output)
    assert len(found) == 12 and found == filled(tmp_path)


def test_passing_errors_are_retried(cluster, bucket, expected, output):
    bucket.fail("", 29, 503, "SlowDown")
    cluster.run(*score(output))
    bucket.mend()
    assert bucket.server.log.read_text().count("refused 503") > 2
    assert stores.findings(sbc.open_results(output)) == expected


@pytest.mark.parametrize("requests", ["PUT .*/pieces/", "GET .*/new/3.mp4"])
def test_a_lasting_error_is_named_and_a_rerun_finishes(cluster, bucket, expected, output, requests):
    cluster.run(*score(output, "s3://bucket/new/2.mp4"))
    bucket.fail(requests, 1, 403, "AccessDenied")
    client = cluster.command(*score(output))
    assert client.wait() == (2 if requests.startswith("PUT") else 1)
    log = client.log.read_text()
    assert "s3://bucket/" in log and "AccessDenied" in log and "Traceback" not in log
    assert dict(sbc.open_results(output)).keys() == {"2.mp4"}
    bucket.mend()
    cluster.run(*score(output))
    assert stores.findings(sbc.open_results(output)) == expected


def test_a_worker_with_the_wrong_credentials_is_named(cluster, output):
    stranger = cluster.add_worker({"AWS_ACCESS_KEY_ID": "DUMMYSTRANGER"})
    client = cluster.command(*score(output))
    status = client.wait()
    stranger.kill()
    assert status == 2 and "cannot see s3://bucket/" in client.log.read_text()


def test_a_manifest_that_cannot_be_reached_is_not_taken_for_missing(bucket, output):
    bucket.fail("HEAD .*/zarr.json", 1, 403, "AccessDenied")
    with pytest.raises(SbcError, match="json: cannot be read"), writing(Folder.at(output), ResultsManifest()):
        pass


def test_one_writer_at_a_time_and_reclaiming(bucket, output):
    folder = Folder.at(output)
    with writing(folder, ResultsManifest()):
        assert not folder.create("leases/1", b"")
        with pytest.raises(SbcError, match="is being written by process"):
            reclaim(folder)
        for key in "items/old/0.npz", "items/old/pes/zarr.json", "items/old/pes/c.0.0.0":
            folder.write(key, bytes(100))
    assert reclaim(folder) == 300
    assert folder.names() == ["zarr.json"]


@pytest.mark.parametrize("name", ["cam[1]", "cam*", "cam?"])
def test_removing_takes_no_name_for_a_pattern(bucket, output, name):
    ours, neighbour = Folder.at(f"{output}/{name}"), Folder.at(f"{output}/cam1")
    for folder in ours, neighbour:
        folder.write("items/old/0.npz", b"data")
    ours.remove("items")
    assert (ours.names(), neighbour.read("items/old/0.npz")) == ([], b"data")


def test_a_refused_delete_is_not_counted_as_freed(bucket, output):
    folder = Folder.at(output)
    with writing(folder, ResultsManifest()):
        folder.write("items/old/0.npz", bytes(100))
    key = f"{output.removeprefix('s3://')}/items/old/0.npz"
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject", "Resource": f"arn:aws:s3:::{key}"}
    bucket.files.call_s3("put_bucket_policy", Bucket="bucket", Policy=json.dumps({"Statement": [rule]}))
    bucket.fail("DELETE .*/items/", 1, 403, "AccessDenied")  # moto applies the policy to bulk deletes only
    try:
        with pytest.raises(SbcError, match="items/old: cannot be removed"):
            reclaim(folder)
    finally:
        bucket.files.call_s3("delete_bucket_policy", Bucket="bucket")
    bucket.mend()
    assert reclaim(folder) == 100


def test_a_folder_that_was_made_in_the_console_is_empty(bucket, output):
    folder, key = Folder.at(output), output.removeprefix("s3://bucket/")
    bucket.files.call_s3("put_object", Bucket="bucket", Key=f"{key}/")
    assert folder.names() == []
    with writing(folder, ResultsManifest()):
        bucket.files.call_s3("put_object", Bucket="bucket", Key=f"{key}/items/")
        folder.write("items/old/0.npz", bytes(100))
    assert reclaim(folder) == 100
    assert (folder / "items").names() == []


def test_an_array_that_is_added_to_a_group_is_found(bucket, output, tmp_path, client):
    group = zarr.open_group(tmp_path / "group", mode="w")
    for count, name in enumerate("ab", 1):
        group.create_array(name, data=synthetic.image(count))
        for path in filter(Path.is_file, (tmp_path / "group").rglob("*")):
            bucket.files.pipe_file(f"{output}/{path.relative_to(tmp_path)}", path.read_bytes())
        assert len(sbc.ingest(f"{output}/group", tmp_path / "corpus")) == count


def test_a_conflict_over_the_lease_is_tried_again(bucket, output):
    bucket.fail("PUT .*/leases/", 2, 409, "ConditionalRequestConflict")
    for _ in range(2):
        with writing(Folder.at(output), ResultsManifest()):
            pass
    assert "refused 409" in bucket.server.log.read_text()


def test_a_store_that_has_gone_is_one_line(cluster, output):
    closed = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    client = cluster.command(*score(output), environment=closed)
    assert client.wait() == 2, client.log.read_text()
    assert client.log.read_text().startswith("Error: s3://bucket/") and client.log.read_text().count("\n") == 1
