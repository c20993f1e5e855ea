# A shared volume at /checkpoints, which daemons write and trainers read.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: StatefulSet|DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: checkpoints, persistentVolumeClaim: {claimName: zerod-checkpoints}}
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --checkpoint-root=/checkpoints
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: checkpoints, mountPath: /checkpoints}
  # The claim itself is read-only here, or the trainers' fsGroup would take it from the daemons.
  - target: {kind: Job}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: checkpoints
          persistentVolumeClaim: {claimName: zerod-checkpoints, readOnly: true}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: checkpoints, mountPath: /checkpoints, readOnly: true}
