# In an image other than the pilot image: divides the container's variables, which `start` has packed,
# between the pilot and its jobs. Sourced by the entry point, after jobs.sh.

mapfile -d '' container_variables < <(base64 -d <<<"$PILOT_IMAGE_ENVIRONMENT")
unset PILOT_IMAGE_ENVIRONMENT
image_path=/usr/local/bin:/usr/bin:/bin job_libraries=''

for entry in "${container_variables[@]}"; do
    case ${entry%%=*} in
    PATH) image_path=${entry#*=} ;;
    # Root must load no library from a directory to which a job may be able to write.
    LD_LIBRARY_PATH) if ((EUID)); then export "$entry"; else job_libraries=${entry#*=}; fi ;;
    PILOT_* | TMPDIR | TZ | CUDA_* | NVIDIA_* | X509_* | *_proxy | *_PROXY) export "$entry" ;;
    esac
done
settings=${PILOT_CONFIG:-$(base64 -d <<<"${PILOT_CONFIG_BASE64:-}")}
for entry in "${container_variables[@]}"; do
    [[ $settings != *"\$ENV(${entry%%=*}"[:\)]* || $entry == PATH=* ]] || export "$entry"
done
PATH+=:$image_path
export OPENSSL_CONF=/dev/null # the image's file is for another OpenSSL

# Replaces the function of jobs.sh. A job's own values override all of these.
set_job_environment() {
    local entry text='' libraries=$job_libraries${job_libraries:+${LD_LIBRARY_PATH:+:}}${LD_LIBRARY_PATH:-}
    export PILOT_JOB_PATH=${PATH#*:}
    # A later value replaces an earlier one. The last two may have gained the GPU driver's directories.
    for entry in "${container_variables[@]}" "PATH=$PILOT_JOB_PATH" ${libraries:+"LD_LIBRARY_PATH=$libraries"}; do
        case $entry in
        PILOT_* | _CONDOR_* | KUBERNETES_* | *[$'\n\r']*) ;; # HTCondor cannot pass a line break
        [!=]*=*) text+="'${entry//\'/\'\'}' " ;;
        esac
    done
    text=${text//\"/\"\"}
    text=${text//\$/\'\$(DOLLAR)\'} # HTCondor misreads two of these macros with nothing between them
    configure "STARTER_JOB_ENVIRONMENT = \"$text$(job_identity)\""
}
