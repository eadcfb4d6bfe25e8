"""Ray's launcher takes cluster.yaml as far as a simulated AWS on loopback allows."""

import json
import re

import boto3
import pytest
from moto.server import ThreadedMotoServer
from ray.autoscaler._private.aws.config import bootstrap_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.s3 import environment


@pytest.fixture
def aws(monkeypatch, tmp_path, load):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in environment(f"http://127.0.0.1:{server.get_host_and_port()[1]}").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path))  # The launcher saves an SSH key there.
    yield boto3.Session(region_name=load("cluster.yaml")["provider"]["region"])
    server.stop()


def test_the_file_fits_rays_schema_and_holds_no_key(root, load):
    config = load("cluster.yaml")
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"
    assert not re.search("(?i)secret|access_key|credentials", (root / "cluster.yaml").read_text())


def test_the_lifecycle_rules_expire_old_versions_and_no_current_file(aws, root, job, out):
    s3 = aws.client("s3", "us-east-1")
    s3.create_bucket(Bucket="my-bucket")
    configuration = json.loads((root / "jobs/aws/lifecycle.json").read_text())
    s3.put_bucket_lifecycle_configuration(Bucket="my-bucket", LifecycleConfiguration=configuration)
    rules = s3.get_bucket_lifecycle_configuration(Bucket="my-bucket")["Rules"]
    assert any("AbortIncompleteMultipartUpload" in rule for rule in rules)
    assert [rule["Expiration"] for rule in rules if "Expiration" in rule] == [
        {"ExpiredObjectDeleteMarker": True}
    ]

    def days_kept(pattern):
        key = f"tokens/{next(out.glob(pattern)).relative_to(out)}"
        return min(
            rule["NoncurrentVersionExpiration"]["NoncurrentDays"]
            for rule in rules
            if key.startswith(rule["Filter"]["Prefix"]) and "NoncurrentVersionExpiration" in rule
        )

    job()
    patterns = "_meta/leases/*", "_meta/ledger*", "index.json", "sizes.json"
    assert [days_kept(pattern) for pattern in patterns] == [1, 1, 1, 1]
    assert [days_kept(pattern) for pattern in ("_meta/dataset.json", "*.tar")] == [30, 30]


def test_the_launcher_gives_each_node_its_role_and_opens_only_ssh(aws, root, load):
    aws.client("cloudformation").create_stack(
        StackName="shardtok",
        TemplateBody=(root / "jobs/aws/roles.yaml").read_text(),
        Parameters=[
            {"ParameterKey": "Input", "ParameterValue": "my-bucket/corpus"},
            {"ParameterKey": "Output", "ParameterValue": "my-bucket/tokens"},
        ],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    config = prepare_config(load("cluster.yaml"))
    config = bootstrap_aws(AWSNodeProvider.fillout_available_node_types_resources(config))
    head, gpu = (config["available_node_types"][name] for name in ("head", "gpu"))
    assert head["resources"] == {"CPU": 0}
    assert gpu["resources"]["CPU"] >= 8 * gpu["resources"]["GPU"] > gpu["min_workers"] == 0

    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    for node in (head, gpu):
        provider.create_node(node["node_config"], {}, 1)
    instances = list(aws.resource("ec2").instances.all())
    assert {
        each.iam_instance_profile["Arn"].rpartition("/")[2]: each.instance_lifecycle
        for each in instances
    } == {"shardtok-head": None, "shardtok-worker": "spot"}
    (group,) = {group["GroupId"] for each in instances for group in each.security_groups}
    rules = aws.resource("ec2").SecurityGroup(group).ip_permissions
    assert [(rule["FromPort"], rule["ToPort"]) for rule in rules if rule["IpRanges"]] == [(22, 22)]
