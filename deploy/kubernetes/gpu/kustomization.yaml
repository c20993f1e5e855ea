# The per-node daemons with their nodes' GPUs. They request none, since a GPU that is given to the
# daemon is taken from the trainers. So the scheduler does not know of their --gpu-memory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../per-node
patches:
  - target: {kind: DaemonSet, name: zerod-node}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --gpu=$(GPUS)
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: zerod-node
        namespace: zerod
      spec:
        template:
          spec:
            runtimeClassName: nvidia
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: zerod
                env:
                  # All that a node has, as in "0,1,2,3".
                  - {name: GPUS, value: "0"}
                  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
                  - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
