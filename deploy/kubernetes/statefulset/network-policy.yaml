apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: zerod
  labels:
    app.kubernetes.io/name: zerod
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: zerod
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: grpc
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: zerod
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              zerod-client: "true"
    # The metrics need no token. The kubelet's probes pass in any case.
    - ports:
        - port: metrics
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
