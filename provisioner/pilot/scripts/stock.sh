# Turns OSG's image, or one derived from it, into a pilot. It runs after the image's own set-up and before
# its daemons, and starts the watcher in the background. $1 is the container's main process.
set -u
main=$1
. "${0%/*}/watch.sh"
. "${0%/*}/prepare.sh"

daemons_run() { kill -0 "$main" 2>/dev/null; }
stop_daemons() { :; } # the daemons end with the container, after the exit record is written
clean_up() { :; }

trap '(($?)) || exit 99' EXIT # with 0, the hook would go on to start the daemons
end_if_asked

# HTCondor reads the image's LOCAL_CONFIG_DIR last, so our settings there override the image's.
dir=$(condor_config_val LOCAL_CONFIG_DIR)
[[ -d $dir && -w $dir ]] || end failed "this image has no writable LOCAL_CONFIG_DIR; check its profile"
config=$dir/99-provisioner.conf
dir=$(mktemp -d "${dir%/*}/provisioner.XXXXXXXXXX")
logs=$(condor_config_val LOG)
touch "$dir/found"
cat >"$config" <<END
include : $dir/found
PRIVATE_NETWORK_NAME = ${dir##*/}
ALLOW_READ = \$(ALLOW_READ) \$(USERNAME)@*
STARTD_ADDRESS_FILE = $logs/.startd_address
STATISTICS_TO_PUBLISH_LIST = \$(STATISTICS_TO_PUBLISH_LIST) JobBusyTime
$PILOT_CONFIG
END
collectors=$(condor_config_val COLLECTOR_HOST 2>&1) ||
    end failed "HTCondor refuses its settings; check htcondor_config: $collectors"
# The lifetime began with the image's set-up, which may have taken minutes.
SECONDS=$(($(date +%s) + PILOT_LIFETIME - $(condor_config_val GLIDEIN_ToRetire)))

prepare_draining "$config"
find_gpus
if [[ $PILOT_CONTAINERS == required && $(condor_config_val HAS_SINGULARITY 2>&1) != [Tt]rue ]]; then
    end failed "Apptainer does not work here; it needs user namespaces, and no seccomp or AppArmor profile"
fi
reach_collector
advertise PilotStartTime "$(date +%s)"
trap - EXIT

on_startd_timeout() {
    [[ -s $logs/.startd_address ]] || end failed "HTCondor has not run for 10 minutes"
    say "the startd does not answer the watcher, so only the image's own limits apply"
    trap - EXIT
    exit
}
(
    trap 'kill "$main"' EXIT
    watch
) &
