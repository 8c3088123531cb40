apiVersion: v1
kind: Namespace
metadata:
  name: dask-sbc
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Besides TLS: only this namespace's pods may open a connection to one another.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: own-pods-only
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
