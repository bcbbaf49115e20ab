# Only the job's own pods reach its ports, which both stint and NCCL choose at random. It does not
# cover InfiniBand or NVLink.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: stint, namespace: training}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: stint}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: stint}
