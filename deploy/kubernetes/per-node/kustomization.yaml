# A daemon on each node labelled zerod-node=true, which that node's trainers reach through shared
# memory. One pod of the StatefulSet stays, since the coordinator needs a fixed address.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: zerod
resources:
  - ../statefulset
  - daemonset.yaml
replicas:
  - {name: zerod, count: 1}
patches:
  # No stricter level allows a hostPath.
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: zerod
        labels:
          pod-security.kubernetes.io/enforce: privileged
