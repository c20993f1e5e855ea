apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: zerod
  labels:
    app.kubernetes.io/name: zerod
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: zerod
      app.kubernetes.io/component: server
