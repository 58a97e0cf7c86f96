# One training run on Kubernetes with KubeRay 1.5.1 or later: `kubectl apply -f docs/rayjob.yaml`.
# Fill in the image, the bucket and the two service accounts, which must exist. See cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: labelfleet-train
spec:
  entrypoint: >-
    labelfleet train s3://BUCKET/data/train.csv
    --out s3://BUCKET/runs/first --cache s3://BUCKET/cache
  backoffLimit: 2  # a new attempt resumes from the bucket
  activeDeadlineSeconds: 86400
  shutdownAfterJobFinishes: true  # or GPU pods outlive the job
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps tasks off the head
        disable-usage-stats: "true"
      template:
        spec:
          serviceAccountName: labelfleet  # may read and write the bucket
          containers:
            - name: head
              image: &image REGISTRY/labelfleet:latest
              env:
                # What one worker below has. The job then asks for GPUs while no worker is up.
                - {name: LABELFLEET_WORKER, value: "CPU=8,GPU=1"}
                # By default a task that runs out of memory is retried for ever.
                - &retries {name: RAY_task_oom_retries, value: "2"}
              resources:
                limits: {cpu: 8, memory: 56Gi, ephemeral-storage: 200Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: labelfleet-worker  # as WorkerRole in aws-stack.yaml
            containers:
              - name: worker
                image: *image
                env: [*retries]
                resources:
                  limits: {cpu: 8, memory: 28Gi, nvidia.com/gpu: 1}
