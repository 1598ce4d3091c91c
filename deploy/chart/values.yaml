# Required: the text of the settings file. Give it with --set-file settings=provisioner.toml
settings: ""

# Required: an image built from images/provisioner, such as registry.example.org/provisioner:1
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # names

# Secrets whose keys appear as files beside the settings file, such as read.token, kubeconfig,
# or the `database_password_file` for PostgreSQL.
secrets: []  # names

replicas: 2

# A lasting volume for an SQLite ledger. It needs `replicas: 1`; more replicas share a ledger in PostgreSQL,
# which `database` in the settings names. With neither, each pod's ledger ends with the pod.
persistence:
  enabled: false
  size: 4Gi
  storageClass: ""  # default: the cluster's
  existingClaim: ""  # a claim of yours, in place of a new one

# Read the pool and report, but do not start, drain or remove pilots.
dryRun: false

# For OpenShift, which refuses a fixed uid. For the pilots, also set `cluster_assigns_uid` in the settings.
clusterAssignsUid: false

serviceAccount:
  create: true
  name: ""  # default: named after the release
  annotations: {}  # such as eks.amazonaws.com/role-arn

rbac:
  # Rights for each Kubernetes backend that has no kubeconfig, in its namespace.
  create: true
  # Also a ClusterRole to list nodes, so that pilots on a cordoned node drain. `discover = true` implies it.
  readNodes: false

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}  # the labels by which your Prometheus selects monitors

# The alert rules. They cover every provisioner that a Prometheus scrapes, so one release is enough.
prometheusRule:
  enabled: false
  labels: {}  # the labels by which your Prometheus selects rules

networkPolicy:
  enabled: false
  # Who may read the status page and the metrics. Default: the pods of this namespace.
  from:
    - podSelector: {}
  # Egress rules. With none, all egress is allowed, because a pool's schedds can be anywhere.
  egress: []

resources:
  requests: {cpu: 100m, memory: 512Mi}
  limits: {memory: 2Gi}

env: []  # as in a container
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}  # default: replicas prefer different nodes
