# Prepares the pilot for jobs: their environment, shared directories and accounts. Sourced by the entry point.

# The guard counts the files in these directories, and deletes them. So use a directory only if the
# backend says that it belongs to this pilot alone, and it is empty now.
find_private_directories() {
    local path found=()
    for path in ${PILOT_PRIVATE_DIRECTORIES:-}; do
        [[ -w $path && -z $(shopt -s nullglob dotglob && echo "$path"/*) ]] && found+=("$path")
    done
    export PILOT_PRIVATE_DIRECTORIES=${found[*]}
    mkfifo -m 600 "$dir/guard.pipe"
}

# NVIDIA's container toolkit puts the driver on the loader's path. GKE mounts it here, and sets no path.
find_gpu_driver() {
    local path
    for path in /usr/local/nvidia/lib{64,}; do
        [[ -d $path ]] && export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$path
    done
    [[ ! -d /usr/local/nvidia/bin ]] || PATH=$PATH:/usr/local/nvidia/bin
}

# A job's own values override all of these. The starter replaces the marker with the job's sandbox.
set_job_environment() {
    local user='$(USERNAME)'
    ((EUID)) || user='$(NOBODY_SLOT_USER)'
    export PILOT_JOB_PATH=$PATH PILOT_JOB_LIBRARY_PATH=${LD_LIBRARY_PATH:-}
    configure \
        "STARTER_JOB_ENVIRONMENT = \"HOME=#CoNdOrScRaTcHdIr# USER=$user LOGNAME=$user SHELL=/bin/bash LANG=C.UTF-8\"" \
        "JOB_INHERITS_STARTER_ENVIRONMENT = PATH LD_LIBRARY_PATH LD_PRELOAD NSS_WRAPPER_* PILOT_JOB_*"
    # condor_ssh_to_job drops LD_PRELOAD, which gives a name to a uid that has none.
    if [[ ${NSS_WRAPPER_PASSWD:-} ]]; then
        { cat "$here/sshd_config"; echo "SetEnv LD_PRELOAD=$LD_PRELOAD"; } >"$dir/sshd_config"
        configure "SSH_TO_JOB_SSHD_CONFIG_TEMPLATE = $dir/sshd_config"
    fi
}

# Runs as root. Each job gets the account that has its slot's name, and cannot read the pilot's files.
separate_users() {
    local path
    setpriv --reuid=slot1_1 --regid=slot1_1 --clear-groups test ! -r "$token" ||
        end failed "jobs could read the token at $token, or root cannot change its uid; mount it with mode 0400"
    # Kubernetes lets everybody write to a volume and to the exit record. A volume with other files may be shared.
    local others=("${dir%/*}"/*) mode=+t
    ((${#others[@]} > 1)) || mode=go-w
    chmod $mode "${dir%/*}" && chmod 755 "$dir" && chmod 700 "$dir"/{log,spool,tokens,keys,tmp} &&
        chown 10000:10000 "$dir"/{log,lock,spool,execute,guard.pipe} ||
        end failed "cannot make $dir private; its volume must let root change owners and modes"
    [[ ! -f /dev/termination-log ]] || chmod 600 /dev/termination-log
    for path in $PILOT_PRIVATE_DIRECTORIES; do chmod 1777 "$path"; done
    configure "include : $here/separate_users_config"
}
