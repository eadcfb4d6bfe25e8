# A Ray cluster on AWS: a small head, and spot GPU workers that exist only while there is work.
# docs/cluster.md has the steps. From the repository's root:
#
#   ray up cluster.yaml
cluster_name: shardtok
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

# `ray up` copies ~/.ray/auth_token to the nodes, and makes that file if there is none.
auth_mode: token

# Ray makes a security group that admits SSH and the cluster's own nodes, and nothing else.
provider:
  type: aws
  region: us-west-2 # The bucket's.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cu130
  container_name: shardtok
  run_options:
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  head:
    # On demand, because it holds the driver. With no CPU declared, it takes no work.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: shardtok-head} # From jobs/aws/roles.yaml.
      # Ray's default machine image has a driver that is too old for CUDA 13.
      ImageId: &machine-image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
      MetadataOptions: {HttpTokens: required}
  gpu:
    min_workers: 0
    max_workers: 8
    # Ray fills in the instance's resources: one L40S, and 16 cores to decode for it.
    resources: {}
    node_config:
      InstanceType: g6e.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: shardtok-worker}
      ImageId: *machine-image
      BlockDeviceMappings: *disk
      MetadataOptions: {HttpTokens: required}

# Only the libraries are installed. The code comes with each job, as its working directory, and the
# copy here is the one that a scheduled job submits from the head.
file_mounts:
  /opt/shardtok/pyproject.toml: ./pyproject.toml
  /opt/shardtok/constraints.txt: ./constraints.txt
  /opt/shardtok/pipeline: ./pipeline
  /opt/shardtok/jobs: ./jobs
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - uv pip install --system --no-cache -r /opt/shardtok/pyproject.toml -c /opt/shardtok/constraints.txt
head_setup_commands:
  # For the autoscaler. s3fs needs its own release of botocore, which boto3 must match.
  - uv pip install --system --no-cache -r /opt/shardtok/pyproject.toml -c /opt/shardtok/constraints.txt boto3

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1
    --metrics-export-port=8080 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
