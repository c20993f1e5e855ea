# An example of elastic trainers, for the user "demo".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: zerod
resources:
  - job.yaml
