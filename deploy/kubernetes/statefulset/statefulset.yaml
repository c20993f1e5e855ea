apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: zerod
  labels:
    app.kubernetes.io/name: zerod
spec:
  serviceName: zerod
  replicas: 2
  podManagementPolicy: Parallel
  # A restart suspends the jobs, so the operator picks the time, and restarts all at once.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: zerod
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zerod
        app.kubernetes.io/component: server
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
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: zerod
              app.kubernetes.io/component: server
      containers:
        - name: zerod
          image: zerod
          args:
            - --listen=0.0.0.0:7460
            # For zerod-0 these two are equal, which makes it the coordinator.
            - --advertise=$(POD_NAME).zerod.$(POD_NAMESPACE).svc:7460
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
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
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
      volumes:
        - name: secrets
          secret: {secretName: zerod-daemon, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        # Room for all that the memory holds.
        resources:
          requests: {storage: 10Gi}
