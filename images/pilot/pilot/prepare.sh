# What the pilot does before it starts HTCondor. Sourced by the entry point, and in stock images too.

# Always a new directory, because pilots may share a host.
make_scratch() {
    local parent
    token=$(realpath -ms -- "${PILOT_TOKEN_FILE:-/etc/pilot/token}")
    for parent in "${PILOT_SCRATCH:-/pilot}" "${TMPDIR:-.}" . /tmp; do
        dir=$(mktemp -d "$(realpath -m -- "$parent")/pilot.XXXXXXXXXX" 2>/dev/null) && break
    done
    [[ $dir ]] || end failed "no directory is writable; mount a volume at /pilot"
    mkdir "$dir"/{log,lock,spool,execute,tokens,keys,tmp} || end failed "cannot write to $dir; is its disk full?"
    cd "$dir" || end failed "cannot enter $dir"
    logs=$dir/log
    export HOME=$dir TMPDIR=$dir/tmp CONDOR_CONFIG=$dir/config
}

# HTCondor needs a private file, with no byte order mark, carriage return or space.
copy_token() {
    if (umask 077 && LC_ALL=C tr -cd '\n!-~' <"$token" >"$dir/token" && echo >>"$dir/token") 2>/dev/null &&
        grep -q '^[^#]' "$dir/token"; then
        mv "$dir/token" "$dir/tokens/pool"
    elif [[ ! -e $dir/tokens/pool ]]; then
        end failed "the token at $token is missing, empty or not readable by uid $EUID; check how it is mounted"
    fi
}

write_config() {
    # STARTD_NAME tells apart the pilots on one host. A pilot with its own host name does not need it.
    if [[ $HOSTNAME == "${PILOT_NAME:-/}"* ]]; then
        PILOT_CONFIG=${PILOT_CONFIG/"STARTD_NAME = $PILOT_NAME@\$(FULL_HOSTNAME)"/}
    fi
    touch "$dir/found"
    cat >"$CONDOR_CONFIG" <<END
LOCAL_DIR = $dir
PILOT_PROGRAMS = $here
PILOT_ID = ${dir##*/}
include : $here/installed_config
include : $here/condor_config
include : $dir/found
${PILOT_CONFIG:-}
STARTD_CRON_JOBLIST = \$(STARTD_CRON_JOBLIST) GUARD
${PILOT_JOB_IMAGE:+include : $here/job_image_config}
END
    advertise GLIDEIN_ToRetire "$retires"
    advertise GLIDEIN_ToDie "$dies"
    collectors=$(condor_config_val COLLECTOR_HOST 2>&1) ||
        end failed "HTCondor refuses its settings; check htcondor_config: $collectors"
}

sign_own_token() {
    (umask 077 && head -c 48 /dev/urandom | base64 >"$dir/keys/POOL" &&
        condor_token_create -identity "self@${dir##*/}" >"$dir/tokens/self") ||
        end failed "cannot sign a token for its own daemons; check the SEC_ settings in htcondor_config"
}

# HTCondor reads the operator's settings after these lines, so the operator's settings override them.
configure() { printf '%s\n' "$@" >>"$dir/found"; }
advertise() { configure "SLOT1_$1 = $2" "SLOT1_STARTD_ATTRS = \$(SLOT1_STARTD_ATTRS) $1"; }

# The startd copies what the watcher writes to this pipe into all its slots.
# $1 is the last configuration file, so that the operator's own list of jobs does not replace this one.
prepare_draining() {
    [[ ${PILOT_DRAIN_FILE:-} ]] && mkfifo -m 600 "$dir/drain.pipe" || return 0
    ((EUID)) || chown --reference="$logs" "$dir/drain.pipe"
    advertise PilotCanDrain true
    cat >>"$1" <<END
STARTD_CRON_JOBLIST = \$(STARTD_CRON_JOBLIST) DRAIN
STARTD_CRON_DRAIN_EXECUTABLE = /bin/cat
STARTD_CRON_DRAIN_ARGS = $dir/drain.pipe
STARTD_CRON_DRAIN_MODE = WaitForExit
STARTD_CRON_DRAIN_PERIOD = 1
END
}

find_gpus() {
    local options ids
    ((PILOT_GPUS)) || { configure "MACHINE_RESOURCE_INVENTORY_GPUs =" "MACHINE_RESOURCE_GPUs = 0"; return; }
    read -ra options < <(condor_config_val GPU_DISCOVERY_EXTRA 2>/dev/null)
    # CUDA refuses a list of short ids.
    within 60 "$(condor_config_val LIBEXEC)/condor_gpu_discovery" -properties -uuid "${options[@]}" >"$logs/GpuLog" 2>&1
    IFS=', ' read -ra ids < <(sed -n 's/^DetectedGPUs *= *"\(.*\)"/\1/p' "$logs/GpuLog")
    ((${#ids[@]} >= PILOT_GPUS)) ||
        end failed "found ${#ids[@]} of $PILOT_GPUS GPUs; check the node's driver and device plug-in, and the runtime class"
    ids=("${ids[@]:0:PILOT_GPUS}")
    { (IFS=,; echo "DetectedGPUs=\"${ids[*]}\""); grep -v '^DetectedGPUs' "$logs/GpuLog"; } >"$dir/gpus"
    configure "MACHINE_RESOURCE_INVENTORY_GPUs = /bin/cat $dir/gpus"
    # Older HTCondor versions write a MIG slice into NVIDIA_VISIBLE_DEVICES with the prefix of a whole GPU.
    [[ ${ids[*]} != *MIG-* ]] || configure "AUTO_SET_NVIDIA_VISIBLE_DEVICES = false"
}

find_cvmfs() {
    local name names
    # Listing a repository also mounts it, where there is an automounter.
    within 10 ls /cvmfs >"$dir/cvmfs" 2>/dev/null
    read -ra names <<<"${PILOT_CVMFS:-} $(tr '\n' ' ' <"$dir/cvmfs")"
    for name in $(printf '%s\n' "${names[@]}" | LC_ALL=C grep -Ex '[[:alnum:]_-]+(\.[[:alnum:]_-]+)+' | sort -u); do
        within 20 ls -A "/cvmfs/$name/" >"$dir/cvmfs" 2>/dev/null && [[ -s $dir/cvmfs ]] || continue
        advertise "HAS_CVMFS_${name//[.-]/_}" true
        advertise "HAS_${name//[.-]/_}" true
    done
}

test_containers() {
    local works=true name reason not_root=()
    [[ ${PILOT_CONTAINERS:-off} == off ]] && return
    configure "SINGULARITY = $here/apptainer" "GUARD_HOOK_PREPARE_JOB = $here/pull_image.py"
    # The starter's own test: it runs a directory and a SIF file as it would run a job's.
    within 120 condor_starter -classad >"$logs/ContainerLog" 2>&1
    if [[ $(grep -cE '^Has(SIF|SandboxImage) = True' "$logs/ContainerLog") != 2 ]]; then
        works=false
        ((EUID)) || not_root=(setpriv --reuid="$daemon_uid" --regid="$daemon_uid" --clear-groups)
        reason=$(timeout 20 "${not_root[@]}" "$here/apptainer" -s exec --contain \
            "$(condor_config_val LIBEXEC)/exit_37.sif" /exit_37 2>&1 | sed 's/\x1b\[[0-9;]*m//g')
        reason="Apptainer does not work here; it needs user namespaces, and no seccomp or AppArmor profile: $reason"
        [[ $PILOT_CONTAINERS == required ]] && end failed "$reason"
        say "$reason"
        configure "SINGULARITY ="
    fi
    for name in Has{Singularity,Container,SIF,SandboxImage,DockerURL} HAS_SINGULARITY SINGULARITY_CAN_USE_SIF; do
        advertise "$name" "$works"
    done
}
