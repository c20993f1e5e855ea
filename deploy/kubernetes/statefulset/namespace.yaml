apiVersion: v1
kind: Namespace
metadata:
  name: zerod
  labels:
    pod-security.kubernetes.io/enforce: restricted
