"""The job runner on toy items: order, failures, checkpoints and commits."""

from functools import partial

import pytest

from dask_sbc import SbcError
from dask_sbc.batching import up_to
from dask_sbc.cluster.runner import ItemPlan, Subtask, read_checkpoint, run_job, write_checkpoint
from dask_sbc.cluster.tasks import each
from dask_sbc.flows.inputs import Inputs
from dask_sbc.media.source import Hints, Source
from dask_sbc.store.corpus import CorpusManifest
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.writer import writing
from tests.support import stores

pytestmark = pytest.mark.usefixtures("client")


def source(name):
    return Source(name, "memory", f"/absent/{name}", "1", Hints())


def inputs(names):
    return Inputs([source(name) for name in names])


def square(argument):
    number, checkpoint = argument
    return SbcError(f"{number} is negative") if number < 0 else write_checkpoint(checkpoint, number**2)


def squares(job, numbers, folder, **options):
    """Each source is a list of numbers, with a subtask for each."""

    def plan(one):
        files = ((number, Folder.at(folder / one.name / f"{number}.json")) for number in numbers[one.name])
        share = 1 / max(1, len(numbers[one.name]))
        return ItemPlan(one, one, (Subtask(pair, share, pair[1]) for pair in files), frames=len(numbers[one.name]))

    plans, restore = map(plan, job.sources), partial(read_checkpoint, int)
    found = {}
    for one, results in job.map("Squaring", each("square", square), plans, restore=restore, **options):
        found[one.name] = results
        job.done(one)
    return found


@pytest.mark.parametrize("batch_size", [1, 4, 100])
def test_each_item_comes_once_with_its_results_in_order(tmp_path, batch_size):
    numbers = {"a": range(9, 0, -1), "b": [], "c": [3], "d": range(7)}
    with run_job("toy", inputs(numbers), None) as job:
        found = squares(job, numbers, tmp_path, batches=up_to(batch_size, lambda _: 1))
    assert found == {name: [number**2 for number in given] for name, given in numbers.items()}
    assert (job.metrics.items_done, job.metrics.frames, job.metrics.outcome) == (4, 17, "done")


def test_an_item_fails_once_and_its_other_subtasks_are_dropped(tmp_path):
    numbers = {"a": range(-1, -1000, -1), "b": [-1, *range(1000)], "c": [2, 3]}
    with run_job("toy", inputs(numbers), None) as job:
        assert squares(job, numbers, tmp_path) == {"c": [4, 9]}
    assert sorted(job.failed) == ["a", "b"] and job.metrics.items_failed == 2
    assert job.metrics.done == pytest.approx(3)
    assert len(list(tmp_path.glob("b/*"))) < 1000


def test_only_subtasks_without_a_readable_checkpoint_are_run(tmp_path):
    numbers = {"a": [1, 2, 3], "b": [4]}
    with run_job("toy", inputs(numbers), None) as job:
        expected = squares(job, numbers, tmp_path)
    (tmp_path / "a/1.json").unlink()
    (tmp_path / "a/2.json").write_text("")
    intact = stores.stamps(tmp_path, "*/[34].json")
    with run_job("toy", inputs(numbers), None) as job:
        assert squares(job, numbers, tmp_path) == expected
    assert job.metrics.frames == 2 and stores.stamps(tmp_path, "*/[34].json") == intact


def test_an_interrupted_job_commits_before_it_removes_checkpoints(tmp_path):
    store, (first, second) = Folder.at(tmp_path), inputs("ab").sources
    with (
        pytest.raises(KeyboardInterrupt),
        writing(store, CorpusManifest(8)) as writer,
        run_job("toy", inputs("ab"), writer) as job,
    ):
        store.write("work/a", b"")
        job.done(first, obsolete=store / "work")
        job.fail(second, SbcError("is damaged"))
        assert store.exists("work/a")
        raise KeyboardInterrupt
    assert read_manifest(store, CorpusManifest).failed == {"b": "is damaged"} and not store.exists("work")
    assert stores.last_run(tmp_path)["outcome"] == "interrupted"


def test_a_job_whose_sources_are_current_starts_no_cluster(tmp_path):
    with (
        writing(Folder.at(tmp_path), CorpusManifest(8)) as writer,
        run_job("toy", inputs("ab"), writer, is_current=lambda _: True) as job,
    ):
        assert squares(job, {}, tmp_path) == {}
    record = stores.last_run(tmp_path)
    assert not job.has_started and (record["outcome"], record["items_skipped"]) == ("nothing to do", 2)


def test_a_quiet_subjob_keeps_its_failures_to_itself(tmp_path, caplog):
    with run_job("toy", inputs("a"), None) as job:
        subjob = job.subjob([source("a")])
        assert squares(subjob, {"a": [-1]}, tmp_path) == {}
    assert (list(subjob.failed), job.failed, job.metrics.outcome) == (["a"], {}, "done")
    assert "negative" not in caplog.text


def test_without_a_store_unsettled_sources_fail_and_it_is_an_error_if_all_do(tmp_path):
    given = Inputs([source("a")], unsettled=[source("b")])
    with pytest.raises(SbcError, match=r"none of the 2 sources.*-1 is negative"), run_job("toy", given, None) as job:
        squares(job, {"a": [-1]}, tmp_path)
    assert "still being written" in job.failed["b"]
