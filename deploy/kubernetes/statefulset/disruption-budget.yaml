apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: zerod
  labels:
    app.kubernetes.io/name: zerod
spec:
  maxUnavailable: 1
  # A daemon that cannot start must not hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: zerod
      app.kubernetes.io/component: server
