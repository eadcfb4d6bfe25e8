# rayjob.yaml, every night. The operator needs its RayCronJob feature gate: see docs/cluster.md.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: shardtok-nightly
spec:
  schedule: "0 2 * * *"
  jobTemplate:
    # A RayCronJob has no concurrency policy. While the last run holds the lease, this one exits 3
    # before it asks for a GPU, and that is no failure.
    entrypoint: sh -c 'shardtok run /etc/shardtok/job.yaml; s=$?; test $s -eq 3 || exit $s'
    # The next night's run is the retry.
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
