# One run, on a cluster of its own whose GPU workers scale from zero. It needs the image of
# jobs/Dockerfile, the service account shardtok and the config map shardtok-job: see docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardtok
spec:
  entrypoint: shardtok run /etc/shardtok/job.yaml
  # shardtok retries shards itself, and KubeRay would retry a bad option or a held lease too.
  backoffLimit: 0
  shutdownAfterJobFinishes: true
  # The head stays this long, for its logs. Idle workers go sooner.
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # It holds the driver, and takes no work.
        num-gpus: "0" # On a GPU node, Ray would count the cards that the image can see.
        disable-usage-stats: "true"
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          serviceAccountName: shardtok
          containers:
            - name: head
              image: registry.example.com/shardtok:0.2.0
              resources:
                requests: {cpu: "2", memory: 12Gi}
                limits: {memory: 12Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/shardtok}
          volumes:
            - name: job
              configMap: {name: shardtok-job}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: shardtok
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: registry.example.com/shardtok:0.2.0
                resources:
                  requests: {cpu: "12", memory: 32Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "12", memory: 32Gi, nvidia.com/gpu: 1}
