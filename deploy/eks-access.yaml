# Gives the Role of rbac.yaml to an IAM role, by way of a Kubernetes group:
#   kubectl apply --namespace NAMESPACE -f rbac.yaml -f eks-access.yaml
#   aws eks create-access-entry --cluster-name CLUSTER --principal-arn ROLE_ARN \
#     --kubernetes-groups pilot-provisioner
# With Cognito, name the user's group here, with the OIDC provider's groups prefix.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pilot-provisioner-eks
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pilot-provisioner
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: pilot-provisioner
