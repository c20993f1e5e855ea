# The example's trainers beside the per-node daemons.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../trainers
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: trainers
        namespace: zerod
      spec:
        template:
          spec:
            nodeSelector:
              zerod-node: "true"
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: trainer
                # At the daemon's own path. The directory, since a restart makes a new socket.
                volumeMounts:
                  - {name: sockets, mountPath: /run/zerod, readOnly: true}
            volumes:
              - name: sockets
                hostPath: {path: /run/zerod-node, type: DirectoryOrCreate}
