# One chief and three workers, which need four free GPUs: no trial starts until the chief has its own.
# Build the image with tuning/Dockerfile, make it available to the cluster, then:
#   kubectl apply -f tuning/kubernetes.yaml
# All pods share one volume, which needs working file locks, as NFSv4 has.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: resnet-search
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: resnet-chief
spec:
  selector: {app: resnet-search, role: chief}
  ports:
    - port: 8000
---
# The chief has no authentication, so only the search's own pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: resnet-chief
spec:
  podSelector:
    matchLabels: {app: resnet-search, role: chief}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: resnet-search}
      ports:
        - port: 8000
---
apiVersion: batch/v1
kind: Job
metadata:
  name: resnet-chief
spec:
  backoffLimit: 20
  template:
    metadata:
      labels: {app: resnet-search, role: chief}
    spec:
      restartPolicy: OnFailure
      volumes:
        - {name: search, persistentVolumeClaim: {claimName: resnet-search}}
      containers:
        - name: chief
          image: keras-resnet:0.2.0
          args: [tune, "tfds:cifar10", --config, tuning/cifar10-depth-shortcut.job.yaml, --out, /search/cifar10]
          env:
            - {name: KERASTUNER_TUNER_ID, value: chief}
            - {name: KERASTUNER_ORACLE_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: KERASTUNER_ORACLE_PORT, value: "8000"}
          # The chief finishes the winner's training.
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: search, mountPath: /search}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: resnet-workers
spec:
  parallelism: 3
  backoffLimit: 100
  template:
    metadata:
      labels: {app: resnet-search, role: worker}
    spec:
      restartPolicy: OnFailure
      volumes:
        - {name: search, persistentVolumeClaim: {claimName: resnet-search}}
      containers:
        - name: worker
          image: keras-resnet:0.2.0
          args: [tune, "tfds:cifar10", --config, tuning/cifar10-depth-shortcut.job.yaml, --out, /search/cifar10]
          env:
            - {name: KERASTUNER_TUNER_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: KERASTUNER_ORACLE_IP, value: resnet-chief}
            - {name: KERASTUNER_ORACLE_PORT, value: "8000"}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: search, mountPath: /search}
