#!/bin/bash
# Process 1 of the lab's namespaces: when it ends, so does everything in the lab.
# node.py gives it ROOT, CACHE, KUBERNETES, CGROUPS, ADDRESS and API_SERVICE_ADDRESS.
set -eu
RUN=$CACHE/run
read -r pid_on_host _ </proc/self/stat
echo "$pid_on_host" >"$RUN/pid"

# Live in the Debian tree, so that the host needs no container runtime. Writes to it are thrown
# away at the end, and the cache folder has the same path here as on the host.
mkdir -p "$RUN"/root/{changes,merged}
cd "$RUN/root"
mount -t tmpfs tmpfs changes
mkdir changes/{upper,work}
mount -t overlay overlay -o "lowerdir=$ROOT,upperdir=changes/upper,workdir=changes/work" merged
cd merged
mkdir -p old ".$CACHE"
mount --bind "$CACHE" ".$CACHE"
if [[ -d /run/lab-guest ]]; then # in the QEMU guest, these two are on its disk: see guest.sh
  mount --bind "$RUN" ".$RUN"
  mkdir "$RUN/containerd"
  mount --bind /run/lab-guest/containerd ".$RUN/containerd"
fi
mount --rbind /dev dev
mount -t proc proc proc
mount -t sysfs sysfs sys
pivot_root . old
cd "$RUN"
export PATH=/usr/sbin:/usr/bin:$KUBERNETES/bin
hash -r
umount -l /old
mount -t tmpfs tmpfs /run

# The cgroup namespace makes the lab's own groups the top of these mounts.
if [[ $CGROUPS == v2 ]]; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # Only an empty group passes controllers down. The process that started this one is in it too,
  # but cannot be named from here, so node.py moves both.
  touch entered
  until [[ -z $(</sys/fs/cgroup/cgroup.procs) ]]; do sleep .1; done
  for name in $(</sys/fs/cgroup/cgroup.controllers); do
    echo "+$name" >/sys/fs/cgroup/cgroup.subtree_control
  done
else
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for names in $(cut -d: -f2 /proc/self/cgroup); do
    folder=/sys/fs/cgroup/${names#name=}
    mkdir "$folder"
    mount -t cgroup -o "${names/#name=/none,name=}" cgroup "$folder"
    [[ $names != *,* ]] || for name in ${names//,/ }; do ln -s "$names" "/sys/fs/cgroup/$name"; done
  done
fi

# The kubelet retunes the kernel unless it already reads the values that it wants.
for folder in vm kernel; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
for pair in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0; do
  file=$(mktemp -p /run)
  echo "${pair#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${pair%=*}"
done
mount --make-rshared /

# One bridge and no route out. HTCondor stalls for a minute on a host name that does not resolve.
hostname lab
printf '127.0.0.1 localhost\n%s lab\n' "$ADDRESS" >/etc/hosts
rm -f /etc/resolv.conf && touch /etc/resolv.conf
ip link set lo up
ip link add lab0 address 02:00:0a:58:00:01 type bridge
ip address add "$ADDRESS/16" dev lab0
ip link set lab0 up
# Each pod's link would get an IPv6 address, and Chromium drops its requests whenever an address comes or goes.
[[ ! -d /proc/sys/net/ipv6 ]] || echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
# The API server listens on its Service's own address and port, so pods need no kube-proxy.
ip address add "$API_SERVICE_ADDRESS/32" dev lo

openssl genrsa -out accounts.key 2048
etcd --data-dir /run/etcd --quota-backend-bytes 4000000000 \
  --heartbeat-interval 1000 --election-timeout 5000 >logs/etcd.log 2>&1 &
containerd --config containerd.toml >logs/containerd.log 2>&1 &
# With neither the node lifecycle controller nor its taints, a made-up node stays Ready.
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs \
  --advertise-address="$ADDRESS" --secure-port=443 \
  --service-cluster-ip-range="$API_SERVICE_ADDRESS/16" --service-account-issuer=https://lab \
  --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
  --token-auth-file=tokens.csv --authorization-mode=RBAC \
  --authentication-token-webhook-config-file=webhook.json \
  --authentication-token-webhook-version=v1 --authentication-token-webhook-cache-ttl=1s \
  --disable-admission-plugins=TaintNodesByCondition \
  --kubelet-preferred-address-types=InternalIP >logs/apiserver.log 2>&1 &

until [[ -e kubeconfig ]]; do sleep .1; done # node.py writes it once the API server is ready
kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
  >logs/scheduler.log 2>&1 &
kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
  --controllers='*,-node-lifecycle-controller' --root-ca-file=certs/apiserver.crt \
  --service-account-private-key-file=accounts.key >logs/controllers.log 2>&1 &
kubelet --config=kubelet.json --kubeconfig=kubeconfig --node-ip="$ADDRESS" \
  --root-dir="$RUN/kubelet" --cert-dir="$RUN/kubelet-certs" >logs/kubelet.log 2>&1 &
exec tini -- sleep infinity
