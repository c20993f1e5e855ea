# Dedicated daemons, each with a volume. Trainers reach them over TCP.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: zerod
resources:
  - namespace.yaml
  - service.yaml
  - statefulset.yaml
  - disruption-budget.yaml
  - network-policy.yaml
