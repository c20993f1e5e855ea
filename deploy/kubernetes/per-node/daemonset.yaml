apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: zerod-node
  labels:
    app.kubernetes.io/name: zerod
spec:
  # A restart suspends the jobs, so the operator picks the time, and restarts all at once.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: zerod
      app.kubernetes.io/component: node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zerod
        app.kubernetes.io/component: node
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7461"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The kubelet cannot be asked for more time. A save that hangs ends by --shutdown-timeout.
      terminationGracePeriodSeconds: 3600
      securityContext:
        runAsNonRoot: true
        runAsUser: 7460
        runAsGroup: 7460
        fsGroup: 7460
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      nodeSelector:
        zerod-node: "true"
      initContainers:
        # The kubelet makes a hostPath for root, and fsGroup does not apply to it.
        - name: own-directories
          image: zerod
          command: [chown, "7460:7460", /var/lib/zerod, /run/zerod]
          resources:
            requests: {cpu: 100m, memory: 32Mi}
            limits: {cpu: 100m, memory: 32Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/zerod}
            - {name: sockets, mountPath: /run/zerod}
      containers:
        - name: zerod
          image: zerod
          args:
            - --listen=0.0.0.0:7460
            - --socket-dir=/run/zerod
            # A new pod has a new address. The id in --state-dir makes it the same daemon.
            - --advertise=$(POD_IP):7460
            - --join=zerod-0.zerod.$(POD_NAMESPACE).svc:7460
            - --join-timeout=10m
            - --state-dir=/var/lib/zerod/state
            - --shutdown-timeout=2m
            - --token-file=/etc/zerod/tokens
            - --tls-cert=/etc/zerod/tls.crt
            - --tls-key=/etc/zerod/tls.key
            - --tls-name=zerod
            - --metrics-listen=0.0.0.0:7461
            - --log-format=json
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # For `kubectl exec ... zeroctl`.
            - {name: ZEROD_TOKEN_FILE, value: /etc/zerod/tokens}
            - {name: ZEROD_TLS_CA, value: /etc/zerod/tls.crt}
            - {name: ZEROD_TLS_NAME, value: zerod}
          ports:
            - {name: grpc, containerPort: 7460}
            - {name: metrics, containerPort: 7461}
          # The kubelet's gRPC probe has no TLS. /healthz answers during a long restore too.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # The daemon's budget is 80% of the limit. With equal requests it is evicted last.
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: secrets, mountPath: /etc/zerod, readOnly: true}
            - {name: state, mountPath: /var/lib/zerod}
            - {name: sockets, mountPath: /run/zerod}
      volumes:
        - name: secrets
          secret: {secretName: zerod-daemon, defaultMode: 0440}
        # These differ from the directories of zerod.service, which the node may also run.
        - name: state
          hostPath: {path: /var/lib/zerod-node, type: DirectoryOrCreate}
        - name: sockets
          hostPath: {path: /run/zerod-node, type: DirectoryOrCreate}
