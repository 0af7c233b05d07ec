"""Runs on a local Dask cluster."""

import os
import signal
import threading
import time
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster

import hexp
from hexp.methods import UnseenWords
from hexp.runs import FailedRows, dask_executor
from tests.toys import LABELS, load_toy_model, score_by_hash

TEXTS = [f"text {i} has some more words" for i in range(60)]
LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


@pytest.fixture(scope="module")
def client():
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as connected:
        yield connected


class WorkerKillingModel:
    """Logs each process that unpickles it, and kills the first worker that receives text 30."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def __setstate__(self, state):
        vars(self).update(state)
        with (self.directory / "loads").open("a") as file:
            print(os.getpid(), file=file)

    def __call__(self, texts):
        if TEXTS[30] in texts and not (self.directory / "killed").exists():
            (self.directory / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [[1 - probability, probability] for probability in map(score_by_hash, texts)]


class StatefulModel:
    def __call__(self, texts):
        self.batch = texts
        time.sleep(0.002)
        return [[1 - probability, probability] for probability in map(score_by_hash, self.batch)]


class UnpicklingFailsModel(StatefulModel):
    def __reduce__(self):
        return open, ("a file that workers lack",)


def test_dask_run_equals_the_local_run_though_a_worker_is_killed(client, tmp_path):
    model = hexp.load(WorkerKillingModel(tmp_path), labels=LABELS)
    with pytest.warns(FailedRows):
        run = hexp.explain_many(model, [*TEXTS, ""], "he-lime", samples=20, out=tmp_path / "run", client=client)
    assert (tmp_path / "killed").exists()
    assert list(run) == list(hexp.explain_many(model, TEXTS, "he-lime", samples=20))
    assert [failure.row for failure in run.failures] == [60]
    process_ids = (tmp_path / "loads").read_text().split()
    assert 2 <= len(process_ids) == len(set(process_ids)) <= 3


def test_only_errors_on_dask_equals_the_local_run(client):
    arguments = {"model": load_toy_model(score_by_hash), "texts": TEXTS, "labels": ["yes"] * 60, "only": "errors"}
    remote = hexp.explain_many(**arguments, client=client)
    assert not arguments["model"].function.batches
    local = hexp.explain_many(**arguments)
    assert (list(remote), remote.predictions) == (list(local), local.predictions)


def test_transformer_on_dask_equals_the_local_run_and_reports_truncation(client, tiny_model):
    model = tiny_model(max_position_embeddings=16)
    runs = []
    for run_client in (client, None):
        with pytest.warns(UnseenWords, match="1 of the 3 texts"):
            runs.append(hexp.explain_many(model, ["good", "bad film", "good " * 30], "loo", client=run_client))
    for remote, local in zip(*runs, strict=True):
        assert remote.word_scores == pytest.approx(local.word_scores, abs=1e-5, nan_ok=True)


def test_a_worker_that_cannot_load_the_model_reports_the_cause(client, tiny_model):
    with pytest.raises(hexp.InputError, match=r"could not load the model: FileNotFoundError.*workers lack"):
        hexp.explain_many(hexp.load(UnpicklingFailsModel(), labels=LABELS), TEXTS, client=client)
    with pytest.raises(hexp.InputError, match=r"could not load the model.*cuda:99"):
        hexp.explain_many(tiny_model(), TEXTS, client=client, worker_device="cuda:99")


def test_dask_worker_serializes_model_calls():
    model = hexp.load(StatefulModel(), labels=LABELS)
    with Client(n_workers=1, threads_per_worker=4, processes=False, **LOOPBACK) as threaded_client:
        run = hexp.explain_many(model, TEXTS, "loo", client=threaded_client)
    assert list(run) == list(hexp.explain_many(model, TEXTS, "loo"))


@pytest.mark.parametrize(("lost", "message"), [("worker", "Every Dask worker"), ("scheduler", "scheduler has closed")])
def test_losing_the_cluster_raises_and_the_run_resumes(tmp_path, monkeypatch, lost, message):
    monkeypatch.setattr(dask_executor, "NO_WORKERS_TIMEOUT_SECONDS", 0.1)
    path = tmp_path / "explanations.jsonl"
    model = load_toy_model(lambda text: time.sleep(0.005) or score_by_hash(text))

    def close_after_first_result():
        while not path.exists():
            time.sleep(0.01)
        cluster.sync(cluster.workers[0].close if lost == "worker" else cluster.scheduler.close)

    with (
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **LOOPBACK) as cluster,
        Client(cluster.scheduler_address) as doomed_client,
    ):
        thread = threading.Thread(target=close_after_first_result, daemon=True)
        thread.start()
        with pytest.raises(hexp.InputError, match=message):
            hexp.explain_many(model, TEXTS * 10, "loo", out=tmp_path, client=doomed_client)
        thread.join()
        doomed_client.close()
        with dask.config.set(
            {"distributed.comm.timeouts.connect": "1s"}
        ):  # Closing first tries to reach the scheduler.
            cluster.close()
    assert 0 < len(hexp.read(tmp_path)) < 600
    assert len(hexp.explain_many(load_toy_model(score_by_hash), TEXTS * 10, "loo", out=tmp_path)) == 600


def test_a_text_that_kills_every_worker_fails_alone(tmp_path):
    def exit_on_poison(texts):
        if "poison" in texts:
            while not (tmp_path / "explanations.jsonl").exists():  # Dask takes 30 s to give up on a lost result.
                time.sleep(0.01)
            os._exit(1)
        return [[0.4, 0.6]] * len(texts)

    model = hexp.load(exit_on_poison, labels=LABELS)
    with (
        # Otherwise the cluster gives up on a worker that is restarting 15 s after its first death.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        Client(n_workers=1, threads_per_worker=1, scheduler_kwargs={"allowed_failures": 0}, **LOOPBACK) as own_client,
        pytest.warns(FailedRows, match="Row 1: Every worker that ran this text died"),
    ):
        run = hexp.explain_many(model, ["a", "poison", "b"], "loo", out=tmp_path, client=own_client)
    assert [explanation.text for explanation in run] == ["a", "b"]
