apiVersion: batch/v1
kind: Job
metadata:
  name: convert-ranker
spec:
  backoffLimit: 6
  # Two clients must not write one output at the same time.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Preemption, eviction or a lost node: go on, and do not count it.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # A wrong request, or a damaged source: another try would end the same way.
      - action: FailJob
        onExitCodes: {containerName: convert, operator: In, values: [2, 3]}
      # A conflict, or a failure of storage or of the cluster: try again, up to backoffLimit times.
      - action: Count
        onExitCodes: {containerName: convert, operator: In, values: [4, 5]}
  template:
    metadata:
      labels: {app: embedckpt, role: client}
    spec:
      restartPolicy: Never
      serviceAccountName: embedckpt
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      containers:
        - name: convert
          image: embedckpt
          command: [embedckpt, convert, "gs://models/ranker", "gs://models/ranker-v6e"]
          args:
            - --num-devices=2048
            - --device-kind=v6e
            - --scheduler=tcp://dask:8786
            - --resume
            - --scratch=/scratch
            - --max-memory=1GiB
            - --json
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
      volumes:
        - name: scratch
          emptyDir: {}
