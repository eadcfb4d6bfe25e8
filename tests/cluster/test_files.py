"""The files that set up a cluster fit their schemas, the product and one another."""

import os
import re
import shlex
import subprocess

import jsonschema
import pytest
import yaml

from pipeline.cli.options import load_job

MANIFESTS = {"rayjobs": "jobs/kuberay/rayjob.yaml", "raycronjobs": "jobs/kuberay/raycronjob.yaml"}


def strict(schema):
    """Kubernetes drops a misspelt key in silence, and JSON Schema would allow it."""
    if "properties" in schema:
        properties = {name: strict(each) for name, each in schema["properties"].items()}
        return {**schema, "properties": properties, "additionalProperties": False}
    return {**schema, "items": strict(schema["items"])} if "items" in schema else schema


@pytest.mark.parametrize("kind", MANIFESTS)
def test_a_manifest_fits_kuberays_schema(shared, load, kind):
    text = (shared / f"kuberay/ray.io_{kind}.yaml").read_text()
    crd = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    manifest = load(MANIFESTS[kind])
    versions = {f"{crd['group']}/{each['name']}": each for each in crd["versions"]}
    schema = versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]
    validator = jsonschema.Draft4Validator(strict(schema))
    assert manifest["kind"] == crd["names"]["kind"]
    validator.validate(manifest)
    misspelt = yaml.safe_load(yaml.dump(manifest).replace("tolerations:", "toleration:"))
    assert not validator.is_valid(misspelt)


def test_the_scheduled_job_has_the_cluster_of_the_single_one(load):
    single = load(MANIFESTS["rayjobs"])["spec"]
    scheduled = load(MANIFESTS["raycronjobs"])["spec"]["jobTemplate"]
    assert single.pop("entrypoint") in scheduled.pop("entrypoint")
    assert single == scheduled
    cluster = single["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    head = cluster["headGroupSpec"]["rayStartParams"]
    assert (head["num-cpus"], head["num-gpus"]) == ("0", "0")
    assert cluster["enableInTreeAutoscaling"]
    assert [group["minReplicas"] for group in cluster["workerGroupSpecs"]] == [0]


@pytest.mark.parametrize(("status", "reported"), [(0, 0), (3, 0), (1, 1), (2, 2), (143, 143)])
def test_the_scheduled_job_takes_a_held_lease_for_no_failure(load, tmp_path, status, reported):
    (tmp_path / "shardtok").write_text(f"#!/bin/sh\nexit {status}\n")
    (tmp_path / "shardtok").chmod(0o755)
    entrypoint = load(MANIFESTS["raycronjobs"])["spec"]["jobTemplate"]["entrypoint"]
    # KubeRay pastes it into a shell line after `ray job submit --`, which quotes each word again.
    for command in (entrypoint, shlex.join(shlex.split(entrypoint))):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        assert subprocess.run(command, shell=True, env=env).returncode == reported


@pytest.mark.parametrize(
    ("ray_starts", "status", "reported"), [(True, 0, 0), (True, 3, 3), (False, 0, 1)]
)
def test_the_slurm_script_succeeds_only_if_the_run_did(
    root, tmp_path, ray_starts, status, reported
):
    (script,) = re.findall(
        r"(?s)```sh\n(#!/bin/bash.*?)```", (root / "docs/cluster.md").read_text()
    )
    run_command = 'while [ "$1" != -- ]; do shift; done; shift; "$@"'
    stand_ins = {
        "scontrol": "echo node1",
        "srun": '"$@"',
        # `ray symmetric-run` prints that `ray start` failed, and exits 0.
        "ray": f'[ "$1" = symmetric-run ] || exit 0; {run_command if ray_starts else "exit 0"}',
        "shardtok": f"exit {status}",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    assert subprocess.run(["bash", "-c", script], env=env, cwd=tmp_path).returncode == reported
    assert {path.name for path in tmp_path.iterdir()} == set(stand_ins)


def test_every_file_has_the_same_ray_and_python(root, load):
    ray = re.search(r"(?m)^ray==(\S+)", (root / "constraints.txt").read_text())[1]
    python = re.search(r'requires-python = ">=3\.(\d+)"', (root / "pyproject.toml").read_text())[1]
    image = load("cluster.yaml")["docker"]["image"]
    assert re.fullmatch(rf"rayproject/ray:{re.escape(ray)}-py3{python}-cu\d+", image)
    assert re.findall(r"(?m)^FROM (\S+)", (root / "jobs/Dockerfile").read_text()) == [image]
    for name in MANIFESTS.values():
        assert re.findall(r'rayVersion: "(.*)"', (root / name).read_text()) == [ray]


def test_the_build_and_the_launcher_copy_files_that_exist(root, load):
    copies = re.findall(r"(?m)^COPY --\S+ (.*) \S+$", (root / "jobs/Dockerfile").read_text())
    copied = {name for names in copies for name in names.split()}
    assert copied == set(re.findall(r"(?m)^!(.*)", (root / ".dockerignore").read_text()))
    mounted = load("cluster.yaml")["file_mounts"].values()
    assert all((root / name).exists() for name in (*copied, *mounted))


def test_the_example_job_files_are_valid(root):
    jobs = {path.name: load_job(str(path), {}) for path in (root / "jobs/examples").iterdir()}
    assert jobs["corpus.yaml"].pool_size == (1, 8)
    assert [view.name for view in jobs["two-views.yaml"].views] == ["lo", "hi"]
