# Prepares the pilot for jobs: their environment and shared directories. Sourced by the entry point.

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

# A job's name and home, in the syntax of STARTER_JOB_ENVIRONMENT. The starter replaces the marker with the sandbox.
job_identity() {
    local user='$(USERNAME)' home='#CoNdOrScRaTcHdIr#'
    ((EUID)) || user='$(NOBODY_SLOT_USER)'
    [[ ! -d ${PILOT_HOME:-} ]] || home=$PILOT_HOME
    echo "HOME=$home USER=$user LOGNAME=$user"
}

# A job's own values override all of these.
set_job_environment() {
    export PILOT_JOB_PATH=$PATH PILOT_JOB_LIBRARY_PATH=${LD_LIBRARY_PATH:-}
    configure \
        "STARTER_JOB_ENVIRONMENT = \"$(job_identity) SHELL=/bin/bash LANG=C.UTF-8\"" \
        "JOB_INHERITS_STARTER_ENVIRONMENT = PATH LD_LIBRARY_PATH LD_PRELOAD NSS_WRAPPER_* PILOT_JOB_*"
    # condor_ssh_to_job drops LD_PRELOAD, which gives a name to a uid that has none.
    if [[ ${NSS_WRAPPER_PASSWD:-} ]]; then
        { cat "$here/sshd_config"; echo "SetEnv LD_PRELOAD=$LD_PRELOAD"; } >"$dir/sshd_config"
        configure "SSH_TO_JOB_SSHD_CONFIG_TEMPLATE = $dir/sshd_config"
    fi
}
