# All that a job needs: to read its Node's labels.
apiVersion: v1
kind: ServiceAccount
metadata: {name: stint, namespace: training}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: stint-read-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stint-read-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stint-read-nodes}
subjects:
  - {kind: ServiceAccount, name: stint, namespace: training}
