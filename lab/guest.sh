#!/bin/bash
# Process 1 of the QEMU guest: when it ends, so does the guest. It starts with the host's files,
# read-only, as its root. guest.py gives it TREE and RUN on the kernel's command line.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

# Changes to the host's files go to the guest's own disk, which comes with the images for containerd.
mkdir /run/{disk,root}
mount /dev/vda /run/disk
mkdir /run/disk/{upper,work,run}
mount -t overlay overlay -o lowerdir=/,upperdir=/run/disk/upper,workdir=/run/disk/work /run/root
cd /run/root
# This hides the host's own lab, if one is up. Also, a node cannot keep its data on an overlay.
mkdir -p ".$RUN"
mount --bind /run/disk/run ".$RUN"
for folder in dev proc sys; do mount --move /$folder $folder; done
mount -t tmpfs tmpfs run
mkdir -p run/{old,share,lab-guest} dev/shm
mount --bind /run/disk run/lab-guest
pivot_root . run/old
mount -t tmpfs tmpfs /dev/shm
mount -t 9p -o trans=virtio share /run/share
ln -sfn /proc/self/fd /dev/fd

# The kernel's modules are in the guest's Debian tree, not among the host's.
printf '#!/bin/sh\nexec /usr/sbin/chroot %s /usr/sbin/modprobe "$@"\n' "$TREE" >/run/modprobe
chmod +x /run/modprobe
echo /run/modprobe >/proc/sys/kernel/modprobe

# As systemd would.
mount -t cgroup2 -o nsdelegate,memory_recursiveprot cgroup2 /sys/fs/cgroup
echo +cpuset +cpu +io +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
"$TREE/usr/bin/busybox" ip link set lo up

code=0
sh /run/share/command </dev/null >>/run/share/output 2>&1 || code=$?
[[ ! -d $RUN/logs ]] || cp -r "$RUN/logs" /run/share || true
echo $code >/run/share/exit-code
"$TREE/usr/bin/busybox" poweroff -f
