# Keeps the pilot image on every GPU node, so that a pilot does not wait for it.
# Set the image and the node label, then:
#   kubectl apply --namespace NAMESPACE -f pre-pull.yaml
# The container only sleeps. While it does, the kubelet does not delete its image.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pilot-pre-pull
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pilot-pre-pull
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pilot-pre-pull
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:  # either label will do
              - matchExpressions: [{ key: k8s.amazonaws.com/accelerator, operator: Exists }]
              - matchExpressions: [{ key: nvidia.com/gpu.product, operator: Exists }]
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: pilot-image
          image: registry.example.org/pilot:1  # as in [pilot]
          command: [sleep, infinity]
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: void }
          resources:
            requests: { cpu: 1m, memory: 8Mi }
            limits: { memory: 32Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
