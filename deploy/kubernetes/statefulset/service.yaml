# It only names the pods. Each daemon holds other chunks, so nothing may balance between them.
apiVersion: v1
kind: Service
metadata:
  name: zerod
  labels:
    app.kubernetes.io/name: zerod
spec:
  clusterIP: None
  # A daemon is reached before it is ready, and while it stops.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: zerod
    app.kubernetes.io/component: server
  ports:
    - name: grpc
      port: 7460
      targetPort: grpc
