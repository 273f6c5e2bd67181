# One daemon on each node, from the Dockerfile's image. Its socket is in the node's /run/tensord.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensord
spec:
  selector:
    matchLabels: {app: tensord}
  # A new pod has lost all names that are only in memory, so replace each when its node can afford that.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: tensord}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      initContainers:
        # The kubelet makes the folder as root.
        - name: own-folder
          image: tensord:local
          command: [chown, "7400:7400", /run/tensord]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/tensord}
      containers:
        - name: tensord
          image: tensord:local
          # The pools' pages are charged to this container, and not to the clients.
          resources:
            requests: {cpu: 100m, memory: 8Gi}
            limits: {memory: 8Gi}
          # There is no liveness probe: the keeper restarts a dead daemon with its state, and a new container has none.
          readinessProbe:
            exec: {command: [tensorctl, status]}
            timeoutSeconds: 5
          securityContext:
            runAsUser: 7400
            runAsGroup: 7400
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/tensord}
      volumes:
        - name: socket
          hostPath: {path: /run/tensord, type: DirectoryOrCreate}
