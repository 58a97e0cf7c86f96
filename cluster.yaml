# A Ray cluster on AWS: one on-demand CPU head, and spot GPU workers that scale from zero.
# Create the security group and roles of docs/aws-stack.yaml, fill in both REPLACE values, and run
# `ray up cluster.yaml` in this folder. See docs/cluster.md.
cluster_name: labelfleet
max_workers: 8
idle_timeout_minutes: 5  # for workers; the head runs until `ray down`
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # `ray down` deletes nodes and their disks

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-cu130
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536
    # What one worker below has. Jobs then ask for GPUs while no worker is up.
    - --env LABELFLEET_WORKER=CPU=8,GPU=1
    - --env RAY_task_oom_retries=2  # by default a task that runs out of memory is retried for ever

head_node_type: head
available_node_types:
  head:  # runs the driver and the autoscaler
    resources: {CPU: 0}  # keeps tasks off it
    node_config:
      InstanceType: r6i.2xlarge
      # An Ubuntu image of the region with Docker, the NVIDIA Container Toolkit and a CUDA 13 driver.
      ImageId: &image ami-REPLACE
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}}
      # For a node type without a group, Ray makes one that opens SSH to every address.
      SecurityGroupIds: &groups [sg-REPLACE]
      IamInstanceProfile: {Name: labelfleet-head}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      IamInstanceProfile: {Name: labelfleet-worker}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}

# Nodes get the dependencies. Each job brings the code.
file_mounts:
  /tmp/labelfleet/pyproject.toml: pyproject.toml
setup_commands:
  - pip install uv
  - uv pip install --python "$(which python)" -r /tmp/labelfleet/pyproject.toml --extra dicom --extra optuna
head_setup_commands:
  - pip install boto3

# The dashboard stays on the head's loopback; `ray dashboard cluster.yaml` tunnels to it.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
