# Let this account read gs://models/ranker and write gs://models/ranker-v6e.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: embedckpt
---
apiVersion: v1
kind: Service
metadata:
  name: dask
spec:
  selector: {app: embedckpt, role: scheduler}
  ports:
    - {name: tcp, port: 8786}
---
# Whoever reaches the scheduler or a worker can run code with the workers' access to the buckets.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embedckpt
spec:
  podSelector:
    matchLabels: {app: embedckpt}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: embedckpt}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: embedckpt, role: scheduler}
  template:
    metadata:
      labels: {app: embedckpt, role: scheduler}
    spec:
      automountServiceAccountToken: false
      # Dask would take the variables that Kubernetes makes for the Service, DASK_PORT and others, for its settings.
      enableServiceLinks: false
      containers:
        - name: scheduler
          image: embedckpt
          command: [dask, scheduler]
          args: [--port=8786, --no-dashboard]
          ports:
            - containerPort: 8786
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-worker
spec:
  replicas: 32
  selector:
    matchLabels: {app: embedckpt, role: worker}
  template:
    metadata:
      labels: {app: embedckpt, role: worker}
    spec:
      serviceAccountName: embedckpt
      enableServiceLinks: false
      securityContext: {fsGroup: 1000}
      containers:
        - name: worker
          image: embedckpt
          command: [dask, worker, "tcp://dask:8786"]
          args: [--nthreads=4, --no-dashboard, --memory-limit=0]
          resources:
            # --nthreads times the Job's --max-memory, and room for Dask and the source's metadata.
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
      volumes:
        - name: scratch
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  # For each thread, the largest output tensor and three source tensors: 4 x 4 x 10 GB here.
                  requests: {storage: 200Gi}
