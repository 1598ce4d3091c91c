# All that the provisioner needs in the namespace where it starts pilots:
#   kubectl apply --namespace NAMESPACE -f rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pilot-provisioner
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pilot-provisioner
rules:
  # Without patch, no pilot can be asked to drain.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete, patch]
  # Only for workload = "job".
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, delete]
  # The rest can be left out. `provisioner check` says what is lost.
  - apiGroups: [""]
    resources: [events, resourcequotas]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # To warn before the pilots' token expires. Put your `token_secret` here.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [pilot-token]
    verbs: [get]
  # Only for leader election.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pilot-provisioner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pilot-provisioner
subjects:
  - kind: ServiceAccount
    name: pilot-provisioner
