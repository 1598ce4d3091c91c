# shellcheck shell=bash disable=SC2154
# The portal's job script reads this after it has set `host`. It later writes `port` and `password` to connection.yml.

port_answers() { (: <"/dev/tcp/$host/$port") 2>/dev/null; }

# The pilot may run other sessions of the same user.
for port in $(shuf -i 8000-8999); do port_answers || break; done

# HTCondor sends back no subdirectory, and deletes it with the job.
export JUPYTER_RUNTIME_DIR=$_CONDOR_SCRATCH_DIR/jupyter
export JUPYTER_TOKEN_FILE=$JUPYTER_RUNTIME_DIR/token
mkdir -m 700 "$JUPYTER_RUNTIME_DIR" || exit 1
password=$(create_passwd 32)
printf %s "$password" >"$JUPYTER_TOKEN_FILE"
