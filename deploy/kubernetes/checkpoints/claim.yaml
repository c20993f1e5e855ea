apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zerod-checkpoints
  namespace: zerod
  labels:
    app.kubernetes.io/name: zerod
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
