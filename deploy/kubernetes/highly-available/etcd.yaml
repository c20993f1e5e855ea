apiVersion: v1
kind: Service
metadata:
  name: etcd
  namespace: zerod
  labels:
    app.kubernetes.io/name: zerod-etcd
spec:
  clusterIP: None
  # No member is ready before it has reached another.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: zerod-etcd
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
  namespace: zerod
  labels:
    app.kubernetes.io/name: zerod-etcd
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: zerod-etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zerod-etcd
    spec:
      automountServiceAccountToken: false
      # etcd would take their variables for its own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7462
        runAsGroup: 7462
        fsGroup: 7462
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: zerod-etcd}
      containers:
        - name: etcd
          image: etcd
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --initial-cluster=etcd-0=https://etcd-0.etcd.zerod.svc:2380,etcd-1=https://etcd-1.etcd.zerod.svc:2380,etcd-2=https://etcd-2.etcd.zerod.svc:2380
            - --initial-advertise-peer-urls=https://$(POD_NAME).etcd.zerod.svc:2380
            - --advertise-client-urls=https://$(POD_NAME).etcd.zerod.svc:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            # Every step makes a revision and an entry of the log, of up to 4 KiB each. These flags
            # keep both within the memory limit: the database is mapped, and the log is in memory.
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention=30s
            - --quota-backend-bytes=536870912
            - --snapshot-count=5000
            - --cert-file=/etc/etcd/tls.crt
            - --key-file=/etc/etcd/tls.key
            - --trusted-ca-file=/etc/etcd/tls.crt
            - --client-cert-auth
            - --peer-cert-file=/etc/etcd/tls.crt
            - --peer-key-file=/etc/etcd/tls.key
            - --peer-trusted-ca-file=/etc/etcd/tls.crt
            - --peer-client-cert-auth
            # Otherwise a pod's address must resolve back to a name in the certificate.
            - --experimental-peer-skip-client-san-verification
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: secrets, mountPath: /etc/etcd, readOnly: true}
            - {name: data, mountPath: /var/lib/etcd}
      volumes:
        - name: secrets
          secret: {secretName: zerod-etcd, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: etcd
  namespace: zerod
  labels:
    app.kubernetes.io/name: zerod-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: zerod-etcd
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
  namespace: zerod
  labels:
    app.kubernetes.io/name: zerod-etcd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: zerod-etcd
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: client
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: zerod
    - ports:
        - port: peer
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: zerod-etcd
