# For `stint cordon`. RBAC can only grant every change to every Node, so the policy narrows that to
# cordoning the pod's own. It comes first, and needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: stint-cordon}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-stint
      expression: request.userInfo.username == "system:serviceaccount:training:stint"
  variables:
    - name: both
      expression: "[[object, oldObject], [oldObject, object]]"
  validations:
    - message: a pod may cordon only the Node that it runs on
      expression: >-
        object.metadata.name in
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - message: a pod may only cordon a Node, or take its own cordon back
      expression: >-
        object.spec.?unschedulable.orValue(false)
          ? !oldObject.spec.?unschedulable.orValue(false)
          : oldObject.metadata.?labels[?"stint/cordoned"].hasValue()
    - message: a pod may change nothing else of a Node
      expression: >-
        variables.both.all(pair,
          pair[0].spec.all(key, key == "unschedulable" ||
            (key in pair[1].spec && pair[0].spec[key] == pair[1].spec[key])) &&
          ["labels", "annotations"].all(part, pair[0].metadata[?part].orValue({}).all(key,
            key in ["stint/cordoned", "stint/reason"] ||
            pair[0].metadata[part][?key] == pair[1].metadata[?part][?key])) &&
          ["finalizers", "ownerReferences"].all(part,
            pair[0].metadata[?part] == pair[1].metadata[?part]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: stint-cordon}
spec: {policyName: stint-cordon, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: stint-cordon}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stint-cordon}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stint-cordon}
subjects:
  - {kind: ServiceAccount, name: stint, namespace: training}
