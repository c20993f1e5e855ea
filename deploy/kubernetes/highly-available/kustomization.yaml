# For the layout `statefulset`: three daemons on different nodes, which elect their coordinator
# through an etcd of three members.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - etcd.yaml
replicas:
  - {name: zerod, count: 3}
patches:
  - target: {kind: StatefulSet, name: zerod}
    patch: |
      - op: test
        path: /spec/template/spec/containers/0/args/2
        value: --join=zerod-0.zerod.$(POD_NAMESPACE).svc:7460
      - op: replace
        path: /spec/template/spec/containers/0/args/2
        value: --etcd=https://etcd-0.etcd.zerod.svc:2379,https://etcd-1.etcd.zerod.svc:2379,https://etcd-2.etcd.zerod.svc:2379
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-ca=/etc/etcd/tls.crt}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-cert=/etc/etcd/tls.crt}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --etcd-key=/etc/etcd/tls.key}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: etcd, mountPath: /etc/etcd, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: etcd, secret: {secretName: zerod-etcd, defaultMode: 0440}}
      # A daemon takes its pod for its host, so no two may share a node.
      - op: add
        path: /spec/template/spec/affinity
        value:
          podAntiAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: zerod, app.kubernetes.io/component: server}
  - target: {kind: Job, name: trainers}
    patch: |
      - op: test
        path: /spec/template/spec/containers/0/env/0/name
        value: ZEROD_ADDRESS
      - op: replace
        path: /spec/template/spec/containers/0/env/0/value
        value: zerod-0.zerod.zerod.svc:7460,zerod-1.zerod.zerod.svc:7460,zerod-2.zerod.zerod.svc:7460
      # The example's second argument is its zerod.replicas.
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "2"}
