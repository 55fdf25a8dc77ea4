"""A real local cluster, shared by the tests of this file."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray.data

from samebits import CheckpointError, InvalidRequestError, SamplingParams
from samebits.jobs.running.actors import open_variant
from samebits.jobs.running.cluster import Placement, connect, place
from samebits.ray import Predictor
from samebits.settings import EngineSettings
from tests.jobs.files import (
    MIXED,
    SAMPLED,
    command,
    numbered,
    records,
    run,
    wait_for_rows,
    write_rows,
)
from tests.server.running import wait_for
from tests.support import pictures
from tests.support.adapters import make_adapter

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    """Gives the command line of each process that this one has started."""

    def processes():
        children = {child.pid for child in psutil.Process().children(recursive=True)}
        listed = psutil.process_iter(["cmdline"])
        return {p: " ".join(p.info["cmdline"] or ()) for p in listed if p.pid in children}

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_worker_niceness", "0")  # or tests in other processes starve the actors
        with connect("local"):
            yield processes


def test_a_local_cluster_keeps_to_loopback_and_has_no_api_server(cluster):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert any("raylet" in line for line in cluster().values())
    assert not any("dashboard.py" in line for line in cluster().values())
    sockets = [each for process in cluster() for each in process.net_connections()]
    listening = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == "LISTEN"]
    assert listening
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in listening)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
def test_ctrl_c_ends_the_cluster_and_the_job_resumes(llms, tiny, source, target):
    write_rows(source, numbered(50_000))
    flags = ("--ray", "local", "--device", "cpu", "--temperature", 1.0, "--max-tokens", 8)
    with psutil.Popen(
        command("batch", tiny("llama"), "-i", source, "-o", target, *flags),
        stderr=subprocess.PIPE,
        env=os.environ | {"RAY_worker_niceness": "0"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as job:
        try:
            wait_for_rows(target, 3, lambda: job.poll() is None)
            started = job.children(recursive=True)
        finally:
            job.send_signal(signal.SIGINT)
        said = job.communicate(timeout=120)[1].decode()
    assert "Run it again to resume" in said and "Traceback" not in said
    wait_for(lambda: not any(map(is_alive, started)))
    limit = len(records(target)) + 5
    assert run(llms("llama"), source, target, limit=limit).computed_rows == 5
    run(llms("llama"), source, straight := target.with_name("straight.jsonl"), limit=limit)
    assert target.read_bytes() == straight.read_bytes()


def is_alive(process):
    """In a container there may be nothing to reap an orphan."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_actors_find_the_adapters_that_the_driver_would(cluster, llms, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["default", "named", "data/beside"]):
        make_adapter(tiny("llama"), tmp_path / name, seed=seed)
    cells = [None, "sql", "beside", "absent"]
    rows = [row | {"lora": cell} for row, cell in zip(numbered(4), cells, strict=True)]
    write_rows(tmp_path / "data/in.jsonl", rows)
    options = {"lora": "default", "lora_modules": ["sql=named"], "lora_column": "lora"}
    run(llms("llama"), "data/in.jsonl", "here", **options)
    run(tiny("llama"), "data/in.jsonl", "ray", ray="local", device="cpu", **options)
    assert (tmp_path / "ray").read_bytes() == (tmp_path / "here").read_bytes()
    assert len({record["adapter_hash"] for record in records(tmp_path / "ray")}) == 3
    assert (
        len(json.loads((tmp_path / "ray.manifest.json").read_bytes())["engines"][0]["adapters"])
        == 2
    )


def test_two_actors_give_the_same_bytes_although_one_is_killed(cluster, tiny, mixed_job, target):
    source, expected = mixed_job
    run(tiny("mllama"), source, target, MIXED, device="cpu", limit=10)  # Ray resumes this
    options = {"ray": "local", "ray_actors": 2, "device": "cpu", "max_num_seqs": 2}
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, tiny("mllama"), source, target, MIXED, **options)
        wait_for_rows(target, 70, lambda: not job.done() or not job.result())
        actors = {process: line for process, line in cluster().items() if "EngineActor" in line}
        assert len(actors) == 2
        max(actors, key=lambda actor: sum(actor.cpu_times()[:2])).kill()
        assert len(target.read_bytes()) < len(expected)
        assert job.result().computed_rows == 190
    assert target.read_bytes() == expected
    left = [process for process, line in cluster().items() if "EngineActor" in line]
    assert psutil.wait_procs(left, timeout=60)[1] == []


def test_a_row_that_kills_its_actor_fails_alone(cluster, llms, tiny, source, target, monkeypatch):
    class Deadly:
        content = b""

        def __reduce__(self):  # ends the process that receives it
            return os._exit, (1,)

    rows = numbered(6)
    run(llms("llama"), write_rows(source, rows), here := target.with_name("here.jsonl"))
    rows[1]["image"] = "a.png"
    monkeypatch.setattr("samebits.jobs.inputs.image_files.ImageReader.read", lambda *_: Deadly())
    monkeypatch.setattr("samebits.jobs.running.actors._TRIES", 2)
    run(tiny("llama"), write_rows(source, rows), target, ray="local", device="cpu", max_num_seqs=2)
    written, expected = records(target), records(here)
    killer, _ = written.pop(1), expected.pop(1)
    assert (killer["id"], killer["error"]["code"], killer["error"]["line"]) == (
        "r1",
        "actor_died",
        2,
    )
    assert written == expected


def test_an_actor_that_returns_with_another_engine_stops_the_job(cluster, tiny, source, target):
    model = shutil.copytree(tiny("llama"), source.parent / "model")
    options = {"ray": "local", "device": "cpu", "max_num_seqs": 1}
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, model, write_rows(source, numbered(5000)), target, **options)
        wait_for_rows(target, 2, lambda: not job.done() or not job.result())
        (model / "generation_config.json").write_text('{"top_k": 3}')
        [actor] = [process for process, line in cluster().items() if "EngineActor" in line]
        actor.kill()
        with pytest.raises(InvalidRequestError, match="differs from the job's: config was"):
            job.result()
    assert len({record["fingerprint"] for record in records(target)}) == 1


def test_actors_with_a_library_that_no_finished_row_used_take_over(
    cluster, tiny, source, target, report_version, monkeypatch
):
    report_version("pillow", "1.0")
    job = (tiny("llama"), write_rows(source, numbered(4)), target)
    before = run(*job, device="cpu", limit=2).fingerprint
    monkeypatch.undo()
    after = run(*job, device="cpu", ray="local").fingerprint
    assert before != after
    assert [record["fingerprint"] for record in records(target)] == [before] * 2 + [after] * 2


def test_an_engine_keeps_to_its_actors_cpus(cluster, tiny):
    class Opener:
        async def threads(self, model):
            return open_variant(model, EngineSettings(device="cpu")).settings.threads

    opener = ray.remote(Opener).options(num_cpus=0.5).remote()
    assert ray.get(opener.threads.remote(tiny("llama"))) == 1
    ray.kill(opener)


def test_a_model_that_an_actor_cannot_load_is_reported_plainly(cluster, tiny, source, target):
    broken = shutil.copytree(tiny("llama"), source.parent / "broken")
    (broken / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"config\.json .* is not valid JSON"):
        run(broken, write_rows(source, numbered(1)), target, ray="local", device="cpu")


def test_predictor_in_a_pipeline_answers_as_a_job_does(cluster, llms, tiny, source, target):
    rows = [*numbered(12), {"id": "bad", "prompt": " "}]
    run(llms("llama"), write_rows(source, rows), target)
    answered = ray.data.from_items(rows, override_num_blocks=3).map_batches(
        Predictor,
        fn_constructor_args=[tiny("llama"), SAMPLED],
        fn_constructor_kwargs={"device": "cpu"},
        batch_size=4,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    by_id = {row["id"]: row for row in answered.take_all()}
    for record in records(target):
        assert by_id[record["id"]]["digest"] == (record["digest"] or "")
    assert by_id["bad"]["error"] == "invalid_row: prompt is empty"


def test_predictor_takes_pixel_arrays_and_rows_without_ids(llms, tiny):
    predictor = Predictor(tiny("mllama"), SAMPLED, template="Name this {kind}.", device="cpu")
    shown = [pictures.noise(30, 20, seed) for seed in (1, 2)]
    batch = {"kind": np.array(["cat", "dog"]), "image": np.stack(shown)}
    forward = predictor(batch)
    backward = predictor({name: column[::-1] for name, column in batch.items()})
    assert forward["digest"].tolist() == backward["digest"].tolist()[::-1]
    seed = json.loads(forward["record"][1])["seed"]
    params = SamplingParams(**vars(SAMPLED) | {"seed": seed})
    [alone] = llms("mllama").chat([pictures.user(shown[1], "Name this dog.")], params)
    assert forward["digest"][1] == alone.outputs[0].digest


@pytest.mark.parametrize(
    ("settings", "actors", "nodes", "expected"),
    [
        ({}, None, [{"CPU": 16}, {"CPU": 8}, {}], Placement(2, 8, 0)),
        ({}, 4, [{"CPU": 2}], Placement(4, 0.5, 0)),
        ({"threads": 2}, 3, [{"CPU": 16}], Placement(3, 2, 0)),
        ({}, None, [{"CPU": 8, "GPU": 4}, {"CPU": 8}], Placement(4, 0, 1)),
        ({"device": "cpu"}, None, [{"CPU": 8, "GPU": 4}], Placement(1, 8, 0)),
        ({"device": ["cuda:0", "cuda:1"]}, None, [{"GPU": 3}, {"GPU": 4}], Placement(3, 0, 2)),
    ],
)
def test_placement(settings, actors, nodes, expected):
    assert place(EngineSettings(**settings), actors, nodes) == expected


def test_vectors_are_the_same_on_ray(cluster, llms, tiny, source, tmp_path):
    write_rows(source, numbered(60))
    run(llms("bert-embed"), source, tmp_path / "here.parquet", None)
    run(tiny("bert-embed"), source, tmp_path / "ray.parquet", None, ray="local", device="cpu")
    assert (tmp_path / "ray.parquet").read_bytes() == (tmp_path / "here.parquet").read_bytes()


def test_an_update_on_ray_computes_only_new_requests(cluster, llms, tiny, target, tmp_path):
    rows = [{"id": n, "prompt": f"text {n}"} for n in range(20)]
    run(llms("llama"), rows[:15], target)
    summary = run(tiny("llama"), rows[::-1], target, update=True, ray="local", device="cpu")
    run(llms("llama"), rows[::-1], tmp_path / "fresh.jsonl")
    assert (summary.computed_rows, target.read_bytes()) == (
        5,
        (tmp_path / "fresh.jsonl").read_bytes(),
    )
