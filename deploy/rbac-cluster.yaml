# Optional, read-only, cluster-wide rights. Bind them with:
#   kubectl apply -f rbac-cluster.yaml
#   kubectl create clusterrolebinding pilot-provisioner-NAMESPACE \
#     --clusterrole pilot-provisioner --serviceaccount NAMESPACE:pilot-provisioner
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: pilot-provisioner
rules:
  # To drain the pilots on a cordoned node, and for discover = true.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
